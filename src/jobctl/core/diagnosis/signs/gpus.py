"""Faults of a GPU, its driver, and which rank has it."""

from jobctl.core.diagnosis.signs.sign import Sign

_ONE_GPU_EACH = (
    "start no more ranks on a node than it has visible GPUs (--nproc_per_node), have each call "
    "torch.cuda.set_device(LOCAL_RANK), and check CUDA_VISIBLE_DEVICES; under SLURM, use --gpus-per-node, since "
    "--gpus-per-task shows each rank only one"
)
_ONE_GPU_EACH_IN_RUN = (
    "have the program start no more ranks than resources.gpus_per_node, use the GPU that LOCAL_RANK names, and leave "
    "CUDA_VISIBLE_DEVICES alone"
)

SIGNS = [
    Sign(
        "gpu_hardware",
        """
        uncorrectable ECC error
        uncorrectable NVLink error
        CUDA_ERROR_ECC_UNCORRECTABLE
        CUDA_ERROR_NVLINK_UNCORRECTABLE
        fallen off the bus
        Unable to determine the device handle for GPU
        GPU is lost
        GPU requires reset
        over nvlink or a hardware error
        """,
        pattern=r"NVRM: Xid.*(DBE|ECC|NVLink|GSP|[Uu]ncontained|Row Remap)",
    ),
    Sign(
        "gpu_hardware",
        "CUDA-capable device…busy or unavailable",
        "a GPU is faulty, or is in exclusive mode and held by another process",
        "check with nvidia-smi that no other process or rank has it; if none has, report the node and keep off it",
        "check that no two ranks use one GPU; otherwise report the node, and keep off it with resources.exclude",
    ),
    Sign(
        "cuda_mismatch",
        """
        Driver/library version mismatch
        nvmlInit…INTERNAL ASSERT FAILED
        unsupported display driver / cuda driver combination
        forward compatibility was attempted on non supported HW
        Error 802: system not yet initialized
        CUDA error: system not yet initialized
        """,
        "the parts of the node's NVIDIA driver do not match, or are not all running",
        "take CUDA's compat libraries off LD_LIBRARY_PATH; if that is not it, the node needs a reboot, its driver "
        "reinstalled or its fabric manager started, so tell your administrators",
    ),
    Sign(
        "cuda_mismatch",
        """
        Error: The NVIDIA driver on your system is too old
        driver version is insufficient
        compiled with an unsupported toolchain
        CUDA Driver version found is…Minimum requirement
        API call is not supported in the installed CUDA driver
        device kernel image is invalid
        undefined symbol: nvml
        """,
        "the GPU's driver is too old for the CUDA that torch or another library was built with",
        "install a build for the CUDA version that nvidia-smi shows, or have the driver updated",
    ),
    Sign(
        "cuda_mismatch",
        "NVIDIA driver on your system is too old",
        "the GPU's driver is too old for the CUDA that torch was built with",
        "install a torch for the CUDA version that nvidia-smi shows, or have the driver updated",
        is_often_harmless=True,
    ),
    Sign(
        "cuda_mismatch",
        """
        no kernel image is available
        CUDA error: invalid device function
        Unsupported gpu architecture
        Unknown CUDA arch
        invalid value for --gpu-architecture
        is not defined for option 'gpu-name'
        """,
        "torch, an extension or the CUDA toolkit was not built for this kind of GPU",
        "install a torch and a CUDA that support the GPU (see torch.cuda.get_arch_list()), and rebuild extensions with "
        "TORCH_CUDA_ARCH_LIST set for it",
    ),
    Sign(
        "cuda_mismatch",
        "is not compatible with the current PyTorch installation",
        "torch was not built for this kind of GPU",
        "install a torch whose CUDA supports the GPU; torch.cuda.get_arch_list() lists those of a build",
        is_often_harmless=True,
    ),
    Sign(
        "cuda_mismatch",
        """
        Torch not compiled with CUDA
        Distributed package doesn't have NCCL built in
        has no attribute '_cuda_setDevice'
        """,
        "this build of torch has no CUDA or no NCCL",
        "install a CUDA build of torch for Linux; where there is none, use the CPU and the gloo backend",
    ),
    Sign(
        "cuda_mismatch",
        """
        Found no NVIDIA driver
        couldn't communicate with the NVIDIA driver
        libcuda.so.1: cannot open shared object
        libcuda.so cannot found
        CUDA driver is a stub library
        """,
        "the program cannot find the GPU's driver",
        "run it on a GPU node, with GPUs asked for; start a container with --nv or --gpus; keep CUDA's stubs folder "
        "off LD_LIBRARY_PATH; on your own machine, install the driver",
    ),
    Sign(
        "cuda_mismatch",
        """
        CUDA Setup failed despite GPU being available
        libbitsandbytes_cpu.so: undefined symbol
        libbitsandbytes_cuda…cannot open shared object
        bitsandbytes…CUDA binary not found
        """,
        "bitsandbytes has no library for this CUDA, or cannot find CUDA's",
        "upgrade bitsandbytes, and put CUDA's libraries on LD_LIBRARY_PATH; `python -m bitsandbytes` tests it",
    ),
    Sign(
        "cuda_mismatch",
        """
        CUDAMismatchException
        Installed CUDA version…does not match
        detected CUDA version…mismatches
        compiled with different CUDA
        version of Cuda that does not match the version used to compile
        """,
    ),
    Sign(
        "cuda_mismatch",
        """
        cuDNN version incompatibility
        CUDNN_STATUS_SUBLIBRARY_
        Could not load library libcudnn
        Unable to load any of {libcudnn
        Cannot load symbol cudnn
        Cannot load symbol cublas
        undefined symbol: __nvJitLink
        undefined symbol: nccl
        undefined symbol: cublas
        undefined symbol: cuda
        """,
        "a CUDA library of another version was loaded in place of the one that torch needs",
        "take other copies of CUDA, cuDNN and NCCL off LD_LIBRARY_PATH, or reinstall torch with its nvidia-* packages",
        pattern=r"lib(cu(?!rl|ps)|nv|nccl)\w*\.so[.\d]*: (undefined )?symbol",
    ),
    Sign(
        "cuda_mismatch",
        "",
        "a CUDA library is missing, or is there only in another version",
        "load the CUDA version that the file's name gives, so that it is on LD_LIBRARY_PATH, or install a build of the "
        "package for the CUDA that you have",
        pattern=r"\blib(cu(?!rl|ps)|nv|nccl)\w*\.so[.\d]*: cannot ?open ?shared",
    ),
    Sign(
        "gpu_assignment",
        """
        Duplicate GPU detected
        Multiple ranks detected using the same GPU
        Multiple Ranks are using the same GPU
        """,
        "two ranks use the same GPU",
        _ONE_GPU_EACH,
        _ONE_GPU_EACH_IN_RUN,
    ),
    Sign(
        "gpu_assignment",
        """
        invalid device ordinal
        Invalid device id
        invalid device index
        device >= 0 && device < num_gpus
        You requested gpu…But your machine only has
        is out of range. Please use a device index between
        """,
        "a rank asked for a GPU that it cannot see",
        _ONE_GPU_EACH,
        _ONE_GPU_EACH_IN_RUN,
    ),
    Sign(
        "gpu_assignment",
        """
        ProcessGroupNCCL is only supported with GPUs
        No CUDA GPUs are available
        no CUDA-capable device is detected
        CUDA_ERROR_NO_DEVICE
        No supported gpu backend found
        no GPU resources available
        No GPU found. A GPU is needed
        can only be used on CUDA
        """,
        "the program sees no GPU",
        "ask for GPUs (--gres=gpu:N), and check CUDA_VISIBLE_DEVICES, that nvidia-smi works in the job, and that torch "
        "is a CUDA build that the driver supports",
        "set resources.gpus_per_node, leave CUDA_VISIBLE_DEVICES alone, and test the nodes with `jobctl doctor`",
        is_vague=True,
    ),
    Sign(
        "config_mismatch",
        "out of resource: shared memory",
        "a Triton kernel needs more on-chip memory than this kind of GPU has",
        "lower the kernel's block sizes or num_stages, turn that kernel off, or use a newer GPU",
    ),
    Sign(
        "config_mismatch",
        "cublasLt ran into an error",
        "bitsandbytes' 8-bit multiplication failed, as it does on a GPU that it does not support",
        "upgrade bitsandbytes, or load the model in 4 or 16 bits",
    ),
    Sign(
        "config_mismatch",
        """
        FlashAttention only supports Ampere
        FlashAttention…requires compute capability
        """,
        "the GPU is too old for FlashAttention",
        "use attn_implementation='sdpa' or 'eager', or an Ampere or newer GPU",
        "set model.attn_implementation: sdpa, or ask for a newer resources.gpu_type",
    ),
    Sign(
        "config_mismatch",
        """
        doesn't support bf16
        does not support bfloat16
        bf16 mixed precision requires
        Type bf16 is not supported on your device
        Bfloat16 is only supported on GPUs with
        Feature '.bf16' requires .target
        """,
        "bf16 was asked for, and the GPU is too old for it or is not seen",
        "use fp16 instead, or an Ampere or newer GPU; if it is one, check that torch.cuda.is_available()",
        "set training.bf16: false and training.fp16: true, or ask for a newer resources.gpu_type",
    ),
    Sign(
        "config_mismatch",
        "tf32 requires Ampere",
        "TF32 was asked for, and the GPU is too old for it",
        "turn it off with --tf32 False",
        "set training.tf32: false",
    ),
    Sign(
        "cuda_error",
        """
        CUDA driver initialization failed
        CUDA unknown error
        CUDA error: unknown error
        Unexpected error from cudaGetDeviceCount
        """,
        "CUDA could not start or lost its GPU",
        "check that nvidia-smi works in the job, that the driver suits torch's CUDA, and that CUDA_VISIBLE_DEVICES is "
        "set before torch starts; otherwise the node's driver needs a restart",
        is_vague=True,
    ),
    Sign(
        "cuda_error",
        """
        an illegal memory access was encountered
        CUDA error: an illegal instruction
        CUDA error: misaligned address
        unspecified launch failure
        CUBLAS_STATUS_EXECUTION_FAILED
        CUBLAS_STATUS_INTERNAL_ERROR
        CUBLAS_STATUS_INVALID_VALUE
        CUBLAS_STATUS_NOT_SUPPORTED
        CUDNN_STATUS_EXECUTION_FAILED
        CUDNN_STATUS_INTERNAL_ERROR
        CUDNN_STATUS_MAPPING_ERROR
        CUDNN_STATUS_NOT_SUPPORTED
        was unable to find an engine to execute
        CUDA error: invalid argument
        CUDA error: invalid configuration argument
        """,
        is_vague=True,
    ),
]
