import problem
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
ranks = torch.tensor(1)
dist.all_reduce(ranks)
problem.report(ranks=int(ranks))
dist.destroy_process_group()
