# Plain data parallelism. ../launchers/accelerate.sh supplies the machines, their ranks and the address.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
