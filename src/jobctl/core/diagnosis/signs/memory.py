"""Memory of each kind, and the other limits of a process. Their messages resemble each other and a full disk's."""

from jobctl.core.diagnosis.signs.sign import Sign

_FEWER_WORKERS = "use fewer data-loader workers"

SIGNS = [
    Sign(
        "process_limit",
        """
        Too many open files
        received 0 items of ancdata
        """,
        "a process reached its limit on open files",
        f"raise `ulimit -n` in the job, {_FEWER_WORKERS}, or call "
        "torch.multiprocessing.set_sharing_strategy('file_system')",
    ),
    Sign(
        "process_limit",
        """
        can't start new thread
        pthread_create failed
        Thread creation failed
        fork: Resource temporarily unavailable
        ThreadPoolBuildError
        """,
        "no more threads or processes could be started",
        f"set OMP_NUM_THREADS, OPENBLAS_NUM_THREADS and RAYON_NUM_THREADS low, {_FEWER_WORKERS}, or raise `ulimit -u`",
    ),
    Sign(
        "locked_memory",
        """
        ibv_reg_mr…Cannot allocate memory
        ibv_create_…Cannot allocate memory
        ibv_reg_mr…Resource temporarily unavailable
        max locked memory…ulimit -l
        memlock limit
        allocate some locked memory
        Failed to create CQ…Cannot allocate memory
        register…memory…RLIMIT_MEMLOCK
        mlock…Cannot allocate memory
        """,
    ),
    Sign("locked_memory", "RLIMIT_MEMLOCK is", is_often_harmless=True),
    Sign(
        "locked_memory",
        """
        Call to ibv_reg_mr…failed
        Call to ibv_create_cq failed
        Call to ibv_create_qp failed
        ibv_reg_mr…failed
        Couldn't allocate MR
        Unable to register memory
        """,
        "InfiniBand could not register memory, most often because the limit on locked memory is low",
        "set `ulimit -l unlimited` for the job (--ulimit memlock=-1 for a container); if it already is, try "
        "NCCL_NET_GDR_LEVEL=0 or NCCL_IB_DISABLE=1, and tell your administrators",
        is_vague=True,
    ),
    Sign(
        "shared_memory",
        """
        Error while creating shared memory segment
        NCCL WARN…posix_fallocate failed
        failed to extend /dev/shm
        /dev/shm/nccl-…No space left
        """,
        "shared memory (/dev/shm) is too small for NCCL",
        "enlarge /dev/shm (--shm-size or --ipc=host for a container), or clear what old jobs left there; "
        "NCCL_SHM_DISABLE=1 does without it, more slowly",
    ),
    Sign(
        "shared_memory",
        "No space left on device",
        "shared memory (/dev/shm) is full",
        raised_in=r"SemLock|shm_open|shared_memory\.py|_share_f|_new_shared",
    ),
    Sign(
        "shared_memory",
        """
        Error while attaching to shared memory segment
        unable to open shared memory object
        """,
        "a segment of shared memory could not be opened",
        "the ranks of a node must share one /dev/shm with room in it (--ipc=host for containers); check `ulimit -n`, "
        "and that logging out does not clear it (systemd's RemoveIPC)",
        is_vague=True,
    ),
    Sign(
        "shared_memory",
        """
        bus error encountered in worker
        insufficient shared memory
        workers are out of shared memory
        DataLoader worker…killed by signal: Bus error
        unable to write to file </torch_
        unable to resize file </torch_
        unable to allocate shared memory
        No space left on device: '/dev/shm
        No space left on device: '/psm_
        No space left on device: '/torch_
        unable to mmap…</torch_
        """,
    ),
    Sign(
        "gpu_oom",
        """
        CUDA out of memory
        HIP out of memory
        CUDA error: out of memory
        HIP error: out of memory
        CUDA runtime error (2)
        torch.OutOfMemoryError
        cuda.OutOfMemoryError
        CUBLAS_STATUS_ALLOC_FAILED
        CUDNN_STATUS_ALLOC_FAILED
        CUDA_ERROR_OUT_OF_MEMORY
        cudaErrorMemoryAllocation
        Cuda failure…out of memory
        [CUDA]: out of memory
        Failed to CUDA calloc
        Failed to CUDA malloc
        OOM when allocating tensor
        RESOURCE_EXHAUSTED: Out of memory
        Tried to allocate…total capac
        MPS backend out of memory
        XPU out of memory
        NPU out of memory
        No executable batch size found
        """,
    ),
    Sign(
        "gpu_oom",
        """
        No available memory for the cache blocks
        larger than the maximum number of tokens that can be stored in KV cache
        KV cache is needed, which is larger than the available
        is less than desired GPU memory utilization
        """,
        "vLLM has too little GPU memory for its cache",
        "lower max_model_len, fit gpu_memory_utilization to what is free, or give vLLM more GPUs",
    ),
    Sign(
        "gpu_oom",
        "Some modules are dispatched on the CPU or the disk",
        "the quantized model does not fit in the GPU's free memory",
        "use a larger GPU, more of them or a smaller model, and check that no other process holds the GPU",
    ),
    Sign(
        "cuda_error",  # not gpu_oom, from which the estimates learn what does not fit
        """
        CUBLAS_STATUS_NOT_INITIALIZED
        CUDNN_STATUS_NOT_INITIALIZED
        Create cublas handle failed
        failed to create cublas handle
        Could not create cudnn handle
        Unable to find a valid cuDNN algorithm
        Failed to get convolution algorithm
        NVML_SUCCESS == r INTERNAL ASSERT FAILED
        """,
        "cuBLAS or cuDNN could not start, most often because the GPU's memory is full",
        "lower the batch size; if memory is to spare, run one batch on the CPU to find an index out of range, and "
        "check that torch and the CUDA libraries on LD_LIBRARY_PATH match",
        is_vague=True,
    ),
    Sign(
        "host_oom",
        """
        oom-kill event
        oom_kill event
        srun: error…: Out Of Memory
        Exceeded job memory limit
        Exceeded step memory limit
        exceeded memory limit
        exceeded virtual memory limit
        Out of memory: Kill…process
        cgroup out of memory
        cgroup out-of-memory handler
        OOMKilled
        DefaultCPUAllocator: can't allocate memory
        DefaultCPUAllocator: not enough memory
        DataLoader worker…killed by signal: Killed
        killed due to the node running low on memory
        std::bad_alloc
        memory allocation of…bytes failed
        Unable to allocate…for an array with shape
        The paging file is too small
        """,
        pattern=r"\b(_Array|Arrow)?MemoryError(:|$)|\bOUT_OF_ME(MORY|\+)(\s|$)",
    ),
    Sign("host_oom", "Cannot allocate memory", is_vague=True),
    Sign(
        "user_code",
        """
        DataLoader worker…exited unexpectedly
        subprocesses has abruptly died during map
        process pool was terminated abruptly
        """,
        "a worker process died, most often for want of main or shared memory",
        "use fewer workers, or give the job more memory and a larger /dev/shm; with no workers, an error of their own "
        "shows",
        is_often_harmless=True,
    ),
]
