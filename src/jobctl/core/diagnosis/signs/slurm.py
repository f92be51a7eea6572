"""What SLURM says on refusing a job or a step, and on ending one."""

from jobctl.core.diagnosis.signs.sign import QUOTE, Sign

SIGNS = [
    Sign(
        "config_mismatch",
        """
        Unable to satisfy cpu bind request
        CPU binding outside of job step allocation
        """,
        "srun was asked to bind to CPUs that the job does not have",
        "a job that is submitted from inside another inherits its binding: submit from the login node, unset the "
        "SLURM_CPU_BIND variables, or pass --cpu-bind=none",
    ),
    Sign(
        "slurm_busy",
        """
        submission failed: Socket timed out
        submission failed: Unable to contact slurm controller
        submission failed: Resource temporarily unavailable
        submission failed: Unexpected message received
        submission failed: Zero Bytes were transmitted
        error: Unable to…Socket timed out on send/recv
        error: Unable to…Unable to contact slurm controller
        srun: error: Unable to…Connection reset by peer
        srun: error: Unable to…Zero Bytes were transmitted
        srun: error: Unable to…Unexpected message received
        srun: error: Unable to…Unexpected missing socket error
        MaxJobCount limit reached
        """,
    ),
    Sign(
        "slurm_busy",  # as squeue says it in a job that goes on
        """
        Socket timed out on send/recv operation
        Unable to contact slurm controller
        Slurm temporarily unable to accept job
        Slurm backup controller in standby mode
        """,
        is_often_harmless=True,
    ),
    Sign(
        "slurm_refused",
        """
        Protocol authentication error
        Munge encode failed
        Could not establish a configuration source
        Incompatible versions of client and server code
        """,
        "this machine's SLURM commands are not set up to talk to the controller",
        "submit from a login node, outside any container, with the site's own commands; otherwise tell your "
        "administrators",
    ),
    Sign(
        "slurm_refused",
        """
        Invalid generic resource
        Invalid GRES specification
        Invalid Trackable RESource
        Requested GRES option unsupported
        Duplicate generic resource
        """,
        "SLURM does not know the GPUs or other resources that were asked for, or the job does not have them",
        "correct or remove --gres and --gpus: `sinfo -o '%P %G'` lists the names in each partition, a step can use "
        "only "
        "what its job has, and a job submitted from inside another inherits its request",
    ),
    Sign(
        "slurm_refused",
        """
        Invalid account or account/partition combination
        Invalid account specified
        """,
        "the account is missing or wrong, or may not use that partition",
        "name an --account and a --partition that belong together; `sacctmgr show assoc user=$USER` lists yours, and "
        "if it lists none, ask your administrators",
    ),
    Sign(
        "slurm_refused",
        """
        Invalid partition name
        invalid partition specified
        No partition specified or system default partition
        group not permitted to use this partition
        Required partition not available
        Requested nodes not in this partition
        """,
        "the partition does not exist, or is not open to this job",
        "name a --partition that `sinfo -s` lists as up, and that your account may use",
    ),
    Sign(
        "slurm_refused",
        """
        Invalid qos specification
        QOS not permitted to use this partition
        """,
        "the QOS does not exist, or is not open to this account and partition",
        "correct or remove --qos; `sacctmgr show assoc user=$USER format=account,partition,qos%60` lists yours",
    ),
    Sign(
        "slurm_refused",
        """
        Requested time limit is invalid
        MaxWallDurationPerJob
        PartitionTimeLimit
        Invalid --time specification
        Invalid time limit specification
        Time limit specification required
        """,
        "the time limit is missing, malformed, or longer than the partition or QOS allows",
        "set --time, as D-HH:MM:SS, within what `sinfo -o '%P %l'` and `sacctmgr show qos` allow, or use another "
        "partition",
    ),
    Sign(
        "slurm_refused",
        """
        MaxSubmitJob
        GrpSubmitJob
        """,
        "you or your account have as many jobs queued as are allowed",
        "wait for some to end, and submit fewer at once; each task of an array counts, and a limit of 0 means that the "
        "account may not submit here",
    ),
    Sign(
        "slurm_refused",
        """
        QOSMinGRES
        QOSMinCpu
        QOSMinNode
        QOSMinMem
        sbatch: error…not requesting GPU
        sbatch: error…must request…GPU
        """,
        "the job asks for less than the partition or QOS requires, such as no GPU",
        "ask for the minimum, as with --gres=gpu:1, or use a partition for smaller jobs",
    ),
    Sign(
        "slurm_refused",
        "",
        "the account has too few hours left for this job",
        "ask for less time or fewer resources, use another --account, or ask for more hours",
        pattern=r"\b(Assoc|QOS)Grp\w*Minutes",
    ),
    Sign(
        "slurm_refused",
        """
        error: QOSMax
        error: AssocMax
        error: QOSGrp
        error: AssocGrp
        """,
        "the job asks for more than its account or QOS allows",
        "ask for less of what the limit's name says (GRES means GPUs), or use another --qos or --account; `sacctmgr "
        "show qos` lists the limits",
    ),
    Sign(
        "slurm_refused",
        "Job violates accounting/QOS policy",
        "the job breaks a limit of its account or QOS: on the number of jobs, their size or their time",
        "submit fewer jobs at once, or keep --time, GPUs, CPUs and memory within the limits; `sacctmgr show qos` and "
        "`sacctmgr show assoc user=$USER` list them; check --account and --qos too",
        is_vague=True,
    ),
    Sign(
        "slurm_refused",
        """
        Memory specification can not be satisfied
        Memory required by task is not available
        """,
        "more memory was asked for than a node has, or than the job has for this step",
        "lower or remove --mem and --mem-per-cpu, or use a partition with larger nodes; `sinfo -o '%P %m'` gives their "
        "megabytes",
    ),
    Sign(
        "slurm_refused",
        """
        SLURM_MEM_PER_…are mutually exclusive
        cpus-per-task set by two different environment variables
        cpus_per_task set by two different environment variables
        """,
        "srun has inherited SLURM_ variables that contradict each other",
        "submit from the login node and not from inside a job, or unset the variables that the message names",
    ),
    Sign(
        "slurm_refused",
        """
        More processors requested than permitted
        Unable to create step…Requested node configuration is not available
        Only allocated…nodes asked for
        """,
        "more CPUs, tasks or nodes were asked for than the job or the partition has",
        "lower --ntasks, --cpus-per-task or --nodes: srun's must fit within those of sbatch, and those within the "
        "partition's nodes",
    ),
    Sign(
        "slurm_refused",
        """
        Requested node configuration is not available
        Requested partition configuration not available
        Node count specification invalid
        CPU count per node can not be satisfied
        CPU count specification invalid
        Task count specification invalid
        """,
        "the partition has no nodes with the GPUs, CPUs and memory that were asked for",
        "name the right --partition (and its --qos), or ask for less; `sinfo -o '%P %D %c %m %G %f'` shows what each "
        "has",
    ),
    Sign(
        "slurm_refused",
        """
        Invalid feature specification
        Invalid node name specified
        Requested reservation is invalid
        Access denied to requested reservation
        Invalid license specification
        Invalid wckey specification
        """,
        QUOTE,
        "correct or remove that option; `sinfo -o '%N %f'` lists the nodes and their features for --constraint, and "
        "`scontrol show reservation` the reservations",
    ),
    Sign(
        "slurm_refused",
        """
        Required node not available
        Requested nodes are busy
        step creation temporarily disabled
        step creation still disabled
        """,
        "what was asked for is in use, drained or reserved",
        "for a step, another srun of the job holds it: add --overlap, or do not nest srun; for a job, see `sinfo -R`",
        is_often_harmless=True,
    ),
    Sign(
        "slurm_refused",
        "Invalid job array specification",
        "the array is malformed, or its indices are too high",
        "write --array=0-N, with N below MaxArraySize in `scontrol show config`; split a larger array",
    ),
    Sign(
        "slurm_refused",
        "Job dependency problem",
        "--dependency is malformed, or names a job that SLURM no longer knows",
        "name only the ids of jobs that are still queued or running; `sbatch --parsable` prints a bare id",
    ),
    Sign(
        "slurm_refused",
        """
        Batch script contains DOS line breaks
        /bin/bash^M
        """,
        "the script has Windows line endings",
        "convert it with dos2unix",
    ),
    Sign(
        "slurm_refused",
        """
        This does not look like a batch script
        Batch script is empty
        sbatch: error: Unable to open file
        """,
        "sbatch was not given a batch script",
        "check the script's path, and that its first line is #!/bin/bash; use --wrap for a command",
    ),
    Sign(
        "slurm_refused",
        """
        sbatch: unrecognized option
        srun: unrecognized option
        sbatch: invalid option
        srun: invalid option
        Invalid directive found in batch script
        sbatch: error: Invalid numeric value
        srun: error: Invalid numeric value
        sbatch: error: Invalid --
        srun: error: Invalid --
        """,
        QUOTE,
        "correct that option: this version of SLURM may lack it, and #SBATCH lines do not expand variables",
    ),
    Sign(
        "slurm_refused",
        """
        Unable to confirm allocation for job
        Job/step already completing or completed
        """,
        "srun was started for a job that has ended",
        "unset SLURM_JOB_ID and the other SLURM_ variables that are left over, or get a new allocation",
        is_often_harmless=True,
    ),
    Sign(
        "slurm_refused",
        """
        Batch job submission failed: Unspecified error
        Batch job submission failed: Access/permission denied
        Unable to allocate resources: Unspecified error
        Unable to allocate resources: Access/permission denied
        """,
        "a rule of your site refused the job",
        "do what the site's message before the refusal says; such rules mostly ask for an --account that may use the "
        "partition, a --time, or GPUs (--gres) in a GPU partition",
        is_vague=True,
    ),
    Sign(
        "slurm_refused",
        """
        Batch job submission failed
        Unable to allocate resources:
        Unable to create step for job
        Unable to create job step
        Job submit/allocate failed
        sbatch: fatal:
        srun: fatal:
        """,
        QUOTE,
        is_vague=True,
    ),
    Sign("slurm_refused", "sbatch: error:", QUOTE, is_vague=True, is_often_harmless=True),  # or a site's remark
    Sign(
        "config_mismatch",
        """
        Could not open stdout file
        Could not open stderr file
        """,
        "SLURM could not open the job's log",
        "make the folder of --output and --error before submitting, on a disk that the nodes can write to",
    ),
    Sign(
        "config_mismatch",
        """
        OMPI was not built with SLURM's PMI support
        There are not enough slots available in the system
        """,
        "MPI and SLURM do not agree on how to start the ranks",
        "ask for a task for each rank (--ntasks), and start them with mpirun, or with srun and an --mpi that `srun "
        "--mpi=list` shows",
    ),
    # These are patterns because the capitals count: a program may give up "due to time limit" too.
    Sign("node_failure", "error: Node failure on\nTask launch for…failed on node", pattern=r"DUE ?TO ?NODE ?FAILURE"),
    Sign("time_limit", "has exceeded its time limit and its allocation", pattern=r"DUE ?TO ?TIME ?LIMIT"),
    Sign("preempted", "", pattern=r"DUE ?TO ?PREEMPTION"),
    Sign("cancelled", "", pattern=r"\*\*\* JOB \S+ (ON \S+ )?CANCELLED AT \S+ (DUE (TO|to) SIGNAL \w+ )?\*\*\*"),
]
