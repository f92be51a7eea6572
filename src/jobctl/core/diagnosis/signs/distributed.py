"""Starting the ranks, keeping them alike, and the connections between them."""

from jobctl.core.diagnosis.signs.sign import Sign

SIGNS = [
    Sign(
        "port_in_use",
        """
        Address already in use
        EADDRINUSE
        Tried to launch distributed communication on port
        Only one usage of each socket address
        """,
    ),
    Sign(
        "ddp",
        """
        environment variable…expected, but not set
        DeepSpeed requires the LOCAL_RANK
        `MASTER_ADDR` env was not set
        """,
        "a distributed program was started without its launcher's variables",
        "start it with torchrun, or set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each rank",
        pattern=r"KeyError: '(RANK|LOCAL_RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT|SLURM_PROCID|OMPI_COMM_\w+)'",
    ),
    Sign(
        "missing_module",
        "No module named 'mpi4py'",
        "mpi4py is missing; DeepSpeed wants it when it is started without a launcher",
        "start the program with deepspeed, torchrun or `accelerate launch`, or install mpi4py",
    ),
    Sign(
        "ddp",
        "Default process group…not…initialized",
        "distributed code ran in a process that has no process group",
        "start it with torchrun and call init_process_group first; or, on one GPU, leave out SyncBatchNorm, "
        "DistributedSampler and other distributed calls",
    ),
    Sign(
        "ddp",
        "trying to initialize the default process group twice",
        "the process group was set up twice",
        "call init_process_group only if torch.distributed.is_initialized() is false; a trainer calls it itself",
    ),
    Sign(
        "ddp",
        """
        Expected to mark a variable ready only once
        has been marked as ready twice
        Gradient computed twice for this partition
        """,
        "DDP got a parameter's gradient twice in one step, usually through gradient checkpointing",
        "checkpoint with use_reentrant=False (gradient_checkpointing_kwargs) and set find_unused_parameters=False; or "
        "set static_graph=True, or turn checkpointing off",
    ),
    Sign(
        "ddp",
        """
        Expected to have finished reduction in the prior iteration
        parameters that were not used in producing
        Parameter indices which did not receive grad
        Your training graph has changed in this iteration
        """,
        "some parameters took no part in the loss, and DDP waited for their gradients",
        "freeze or remove them, or set find_unused_parameters=True (ddp_find_unused_parameters for a Trainer)",
        "freeze them, or set training.ddp_find_unused_parameters: true (find_unused_parameters=True in your own DDP)",
    ),
    Sign(
        "ddp",
        """
        DataParallel' object has no attribute
        """,
        "an attribute of the model was looked up on its parallel wrapper",
        "use model.module, or accelerator.unwrap_model(model)",
    ),
    Sign(
        "ddp",
        """
        DDP expects same model across all ranks
        appears not to match sizes of the same param
        """,
        "the ranks have different models, or one had not finished building its own",
        "build the same model, with the same frozen parameters, on every rank, and give each rank its own GPU",
    ),
    Sign(
        "ddp",
        """
        Detected mismatch between collectives on ranks
        All shapes across devices must be valid
        op.preamble.length <= op.nbytes
        disagreement between rank0 and rank
        """,
        "the ranks called different collectives, or passed tensors of different shapes",
        "have every rank run the same steps on the same number of batches, and pad tensors before gathering them",
    ),
    Sign(
        "ddp",
        """
        You can't train a model that has been loaded with `device_map=
        You can't train a model that has been loaded in 8-bit…device
        Zero-3 is not compatible with…device_map
        DistributedDataParallel device_ids and output_device arguments only work with
        DistributedDataParallel's input module must be on the same type of devices
        module must have its parameters and buffers on device
        contains `DTensor` parameters, which is incompatible with DDP
        """,
        "the model was placed on other devices than its rank's, as by device_map='auto'",
        "drop device_map, or put the whole model on the rank's GPU (device_map={'': LOCAL_RANK}, but none with "
        "ZeRO-3); to spread one model over the GPUs, run a single process",
    ),
    Sign(
        "ddp",
        "is not needed when a module doesn't have any parameter that requires a gradient",
        "every parameter of the model is frozen",
        "leave some trainable; load an adapter with is_trainable=True",
    ),
    Sign(
        "ddp",
        """
        in `Trainer(devices=…does not match
        in Lightning, but the number of…configured in SLURM
        in your SLURM bash script, but this variable is not supported
        """,
        "Lightning's devices and nodes do not match SLURM's tasks",
        "set --ntasks-per-node to `devices` and --nodes to `num_nodes`, and start the script with srun",
    ),
    Sign(
        "ddp",
        """
        Tensors must be CUDA and dense
        No backend type associated with device type cpu
        SyncBatchNorm expected input tensor to be on GPU
        """,
        "a tensor on the CPU was given to NCCL",
        "move it to the rank's GPU before the collective, or use a gloo group for it",
    ),
    Sign(
        "ddp",
        "Could not find the transformer layer class",
        "FSDP was told to wrap a layer class that the model does not have",
        "set transformer_layer_cls_to_wrap to the class of this model's layers, which print(model) shows",
    ),
    Sign(
        "ddp",
        "StopIteration in replica",
        "the model reads its own parameters, which DataParallel's copies do not have",
        "use DistributedDataParallel through torchrun, or one GPU",
    ),
    Sign(
        "config_mismatch",
        """
        PyTorch was build without libuv
        PyTorch was built without libuv
        """,
        "this build of torch lacks libuv, which its store uses by default",
        "set USE_LIBUV=0",
    ),
    Sign(
        "port_in_use",
        "Stop_waiting response is expected",
        "another job's ranks answer on the same port",
    ),
    Sign(
        "nccl_setup",
        """
        no socket interface found
        NET/Socket : no interface found
        No usable listening interface found
        NET/IB : No IP interface found
        is neither AF_INET
        WARN…Socket creation failed
        """,
        "NCCL found no network interface that it can use",
        "set NCCL_SOCKET_IFNAME to an interface that `ip addr` shows on every node, or unset it",
    ),
    Sign(
        "nccl_setup",
        """
        ifa != nullptr
        Unable to find address for:
        Unable to find interface for:
        unsupported gloo device
        """,
        "gloo found no network interface that it can use",
        "set GLOO_SOCKET_IFNAME to an interface that `ip addr` shows on every node",
    ),
    Sign(
        "nccl_setup",
        "doesn't support faster communication broadband via P2P",
        "these GPUs do not support peer-to-peer transfers",
        "set NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1, or start with `accelerate launch`",
    ),
    Sign(
        "nccl_setup",
        """
        peer access is not supported between these two devices
        peer mapping resources exhausted
        failed to peer with device
        cudaIpcGetMemHandle failed
        failed to open CUDA IPC handle
        transport/p2p.cc…Cuda failure
        nvmlDeviceGetHandleByPciBusId…failed
        """,
        "NCCL could not connect two GPUs of a node directly",
        "let every rank see all of the node's GPUs (--gpus-per-node, not --gpus-per-task), or set NCCL_P2P_DISABLE=1",
    ),
    Sign(
        "nccl_setup",
        """
        Failed to bind NVLink SHARP
        transport/nvls.cc…Cuda failure
        """,
        "NCCL could not use NVLink SHARP",
        "set NCCL_NVLS_ENABLE=0, and ask your administrators to check the node's fabric manager",
    ),
    Sign(
        "nccl_setup",
        "WARN Error: network…not found",
        "NCCL_NET names a network that NCCL cannot load",
        "unset NCCL_NET, or load the site's NCCL plugin",
    ),
    Sign(
        "nccl_setup",
        "Could not find real path of /sys",
        "NCCL cannot read the node's topology in /sys",
        "mount /sys in the container; in a virtual machine, upgrade NCCL or give it NCCL_TOPO_FILE",
    ),
    Sign(
        "version_mismatch",
        "Mismatched NCCL version detected",
        "the ranks have different versions of NCCL",
        "use the same environment on every node",
    ),
    Sign(
        "gpu_assignment",
        """
        ncclInvalidUsage
        NCCL error…invalid usage
        """,
        "NCCL was used wrongly, most often by two ranks on one GPU",
        "start no more ranks on a node than it has GPUs (--nproc_per_node), give each its own with "
        "torch.cuda.set_device(LOCAL_RANK), and check CUDA_VISIBLE_DEVICES; NCCL_DEBUG=WARN gives NCCL's reason",
        is_vague=True,
    ),
    Sign(
        "nccl_timeout",
        """
        Watchdog caught collective operation timeout
        watchdog got stuck
        WorkNCCL…before timing out
        Timed out waiting…ms for recv
        Timed out waiting…ms for send
        failed to pass monitoredBarrier
        Some NCCL operations have failed or timed out
        """,
    ),
    Sign(
        "rendezvous",
        "is setting up NCCL communicator and retrieving ncclUniqueId",
        "a rank waited in vain for rank 0 to reach their first collective",
        "look in rank 0's log: if it died, mend that; if it was busy, as with preparing data, do that beforehand or "
        "raise the timeout; otherwise check MASTER_ADDR",
    ),
    Sign(
        "rendezvous",
        """
        RendezvousConnectionError
        RendezvousTimeoutError
        RendezvousClosedError
        DistStoreError
        waiting for clients
        client socket has timed out
        store based barrier
        Error: Socket Timeout
        Error: connect() timed out
        connectFullMesh failed
        The connection to the C10d store has failed
        Error: wait timeout after
        """,
        # Error 97 only says that the node has no IPv6.
        pattern=r"(client socket has failed to connect|network addresses of .* cannot be retrieved)(?!.*errno: 97)",
    ),
    Sign(
        "network",
        """
        NET/IB…Got completion
        ibv_modify_qp failed
        NET/IB : Got async
        """,
        "InfiniBand or RoCE could not carry the ranks' traffic",
        "look for a rank that died first; if none did, check NCCL_IB_HCA and NCCL_IB_GID_INDEX, raise NCCL_IB_TIMEOUT, "
        "and tell your administrators; NCCL_IB_DISABLE=1 uses Ethernet, more slowly",
    ),
    Sign(
        "network",
        """
        socketStartConnect
        socketPollConnect
        WARN Connect to…failed
        Call to connect…failed
        NCCL WARN…Connection refused
        NCCL WARN…No route to host
        """,
        "NCCL could not connect to another rank",
        "set NCCL_SOCKET_IFNAME to the interface between the nodes, and check the firewall and that no rank died first",
    ),
    Sign(
        "nccl_error",
        """
        ncclUnhandledCudaError
        unhandled cuda error
        WARN Cuda failure
        """,
    ),
    Sign(
        "network",
        """
        ncclSystemError
        ncclInternalError
        System call (…) failed
        NET/Socket…message truncated
        NCCL error…unhandled system error
        NCCL error…internal error
        """,
        "a system call of NCCL's failed, on the network or in shared memory",
        "NCCL_DEBUG=INFO shows which; across nodes, set NCCL_SOCKET_IFNAME to the interface between them and try "
        "NCCL_IB_DISABLE=1; on one node or in a container, enlarge /dev/shm and try NCCL_P2P_DISABLE=1",
        is_vague=True,
    ),
    Sign(
        "network",
        """
        ncclRemoteError
        NCCL error
        NCCL communicator was aborted
        DistNetworkError
        failed to recv, got 0 bytes
        Connection closed by…peer
        Connection reset by…peer
        Error:…gloo/transport
        Error:…Network is unreachable
        Error:…No route to host
        Error:…Connection refused
        Error:…Connection timed out
        """,
        is_vague=True,
    ),
    Sign(
        "rendezvous",
        """
        Name or service not known
        Temporary failure in name resolution
        """,
        "a host's name could not be resolved",
        "for the ranks, set MASTER_ADDR to a name or address that every node knows; for a download, do it beforehand",
        raised_in=r"distributed|rendezvous",
        is_vague=True,
    ),
]
