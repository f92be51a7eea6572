"""Disks, the Hugging Face hub, checkpoints and data."""

from jobctl.core.diagnosis.signs.sign import QUOTE, Sign

SIGNS = [
    Sign(
        "disk_full",
        """
        No space left on device
        quota exceeded
        Not enough disk space
        not enough space on the disk
        PytorchStreamWriter failed writing
        inline_container…unexpected pos
        Error: unexpected pos
        File too large
        database or disk is full
        """,
    ),
    Sign(
        "file_system",
        """
        Stale file handle
        Stale NFS file handle
        Input/output error
        Remote I/O error
        Transport endpoint is not connected
        endpoint shutdown
        """,
    ),
    Sign(
        "user_code",
        """
        No locks available
        FileSystem does not appear to support flock
        """,
        "the file system has no locks",
        "put the cache (HF_HOME) on one that has, such as the node's own disk",
    ),
    Sign(
        "hub_auth",
        """
        GatedRepoError
        access a gated repo
        access gated repo
        is a gated repository
        is a gated dataset
        Access to model…is restricted
        enable access to public gated repositories
        """,
        "the model or dataset is gated, and the job has no token that may read it",
        "accept its terms on the hub, and log in or export HF_TOKEN, with a token that may read gated repositories",
    ),
    Sign(
        "hub_auth",
        """
        RepositoryNotFoundError
        Repository Not Found for url
        RevisionNotFoundError
        DatasetNotFoundError
        LocalTokenNotFoundError
        is not a valid model identifier
        is not a valid git identifier
        doesn't exist on the Hub
        Invalid user token
        Token is required
        Client Error…Unauthorized…huggingface
        Client Error…Forbidden…huggingface
        HfHubHTTPError: 401
        HfHubHTTPError: 403
        Invalid credentials in Authorization header
        """,
        advice="check the name and revision, or the path if you meant a folder; for a private or gated repository, get "
        "access and export a valid HF_TOKEN",
    ),
    Sign(
        "hub_busy",
        """
        Too Many Requests for url…huggingface.co
        We had to rate limit your IP
        """,
        pattern=r"HTTP\w*Error.*(Too Many Requests|Service (Temporarily )?Unavailable|Bad Gateway|Gateway Time-?out)",
    ),
    Sign(
        "hub_offline",
        """
        CERTIFICATE_VERIFY_FAILED…huggingface
        huggingface.co…CERTIFICATE_VERIFY_FAILED
        """,
        "the hub's certificate was not accepted, as happens behind a proxy",
        "point REQUESTS_CA_BUNDLE and SSL_CERT_FILE at your site's certificates, or download beforehand and run with "
        "HF_HUB_OFFLINE=1",
    ),
    Sign(
        "hub_busy",
        """
        CAS service error
        An error occurred while downloading using `hf_transfer`
        """,
        "a fast download from the hub broke off",
        "try again with HF_HUB_DISABLE_XET=1 and HF_HUB_ENABLE_HF_TRANSFER=0, or download beforehand",
        is_vague=True,
    ),
    Sign(
        "hub_offline",
        """
        We couldn't connect to
        Couldn't reach…Hub
        ConnectionError: Couldn't reach
        LocalEntryNotFoundError
        OfflineModeIsEnabled
        cannot find the requested files in the…cache
        outgoing traffic has been disabled
        HTTPSConnectionPool(host='huggingface.co'
        HTTPSConnectionPool(host='cdn-lfs
        HTTPSConnectionPool(host=….hf.co'
        """,
    ),
    Sign(
        "config_mismatch",
        """
        Config name is missing
        BuilderConfig…not found
        Unknown split
        Couldn't find a dataset script at
        Couldn't find any data file at
        """,
        QUOTE,
        "correct the dataset's name or path, its config and its split",
    ),
    Sign(
        "config_mismatch",
        """
        Repo id must be in the form
        Repo id must use alphanumeric chars
        Incorrect path_or_model_id
        """,
        "the model's folder does not exist, so its path was taken for a name on the hub",
        "correct the path, or put the model there; a relative path starts from the job's working directory",
    ),
    Sign(
        "config_mismatch",
        """
        does not appear to have a file named
        Error no file named
        Can't find 'adapter_config.json'
        Should have a `model_type` key
        Can't load config for
        Can't load the configuration of
        Can't load the model for
        Can't load weights for
        Entry Not Found for url
        """,
        "the folder or repository lacks a file of the model",
        "name the folder that holds config.json and all the weights, and complete its download; a folder with only an "
        "adapter must be loaded with PEFT, or merged with its base model",
        is_vague=True,
    ),
    Sign(
        "version_mismatch",
        """
        Weights only load failed
        WeightsUnpickler error: Unsupported global
        """,
        "from version 2.6, torch.load refuses a checkpoint that holds more than weights",
        "if you trust the file, pass weights_only=False or allow its classes with add_safe_globals; if a library loads "
        "it, upgrade that, or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1",
    ),
    Sign(
        "bad_checkpoint",
        """
        PytorchStreamReader failed
        Error while deserializing header
        HeaderTooLarge
        MetadataIncompleteBuffer
        InvalidHeaderDeserialization
        UnpicklingError
        invalid load key
        pickle data was truncated
        unexpected EOF, expected…more bytes
        Invalid magic number; corrupt file
        storage has wrong…size
        Unable to load weights from pytorch checkpoint
        cloned a repository without having git-lfs
        Consistency check failed: file should be of size
        """,
    ),
    Sign(
        "bad_checkpoint",
        """
        EOFError
        OSError: [Errno 22] Invalid argument
        """,
        raised_in=r"torch.serialization\.py",
    ),
    Sign(
        "bad_checkpoint",
        "EOFError: Ran out of input",
        "a checkpoint or another pickled file is empty or cut short",
        "delete it and save or fetch it again, or use an earlier one; let only one rank write it",
        is_often_harmless=True,
    ),
    Sign(
        "bad_checkpoint",
        """
        Can't find a valid checkpoint
        No valid checkpoint found
        failed to resume from checkpoint
        FileNotFoundError…trainer_state.json
        """,
        "there is no whole checkpoint where training was to resume",
        "resume from a checkpoint-N folder that has the optimizer's or DeepSpeed's state too (save_only_model leaves "
        "that out); on a first run, do not ask to resume",
        "go on from an earlier one with `jobctl resume RUN --from-step N`; your own program must not ask to resume "
        "before it has saved",
        pattern=r"FileNotFoundError.*checkpoint-\d+/",
    ),
    Sign(
        "version_mismatch",
        """
        FileNotFoundError…tmp-checkpoint-
        Directory not empty…tmp-checkpoint-
        """,
        "the ranks raced to rename a checkpoint's folder, a fault of some versions of transformers",
        "upgrade transformers",
    ),
    Sign(
        "user_code",
        "Can't get attribute…on <module",
        "the file was pickled with a class that this program does not have",
        "import that class, in the library version that saved it; save state_dict() instead of whole objects",
    ),
    Sign(
        "config_mismatch",
        "already exists and is not empty",
        "the output folder holds an earlier run",
        "resume from it, choose another folder, or pass --overwrite_output_dir",
    ),
    Sign(
        "config_mismatch",
        "Attempting to deserialize object on",
        "the checkpoint was saved from a GPU that this process does not see",
        "load it with map_location='cpu'; if there should be a GPU, check that the job has one",
    ),
    Sign(
        "user_code",
        """
        Some tensors share memory
        The weights trying to be saved contained shared tensors
        """,
        "safetensors cannot save weights that are tied",
        "save with safetensors' save_model, declare the tied weights, or turn safe serialization off",
    ),
    Sign(
        "bad_data",
        """
        num_samples should be a positive integer
        is out of bounds for size 0
        Cannot find valid samples
        EmptyDatasetError
        corresponds to no data
        SchemaInferenceError
        Please pass `features` or at least one example
        There seems to be not a single sample in your epoch_iterator
        """,
        "the dataset is empty, or nothing is left of it",
        "check its path and format, and that filtering or a length limit does not drop every row; a Trainer also drops "
        "the columns that the model does not take, unless remove_unused_columns=False",
    ),
    Sign(
        "bad_data",
        "No columns in the dataset match the model's forward",
        "the dataset has no column that the model takes",
        "tokenize it first, or set remove_unused_columns=False if the collator does that",
    ),
    Sign(
        "bad_data",
        """
        JSON parse error: Column…changed from
        DatasetGenerationCastError
        because column names don't match
        All the data files must have the same columns
        Couldn't cast array of type
        cannot mix…and non-
        ArrowTypeError
        ArrowInvalid: Could not convert
        """,
        "the rows differ in their columns, or in a column's type",
        "give every row the same columns with one type each, and write JSON as one object to a line",
    ),
    Sign(
        "bad_data",
        "ArrowInvalid: Column…expected length",
        "a batched map returned columns of different lengths",
        "pass remove_columns=dataset.column_names to map, if it changes the number of rows",
    ),
    Sign(
        "bad_data",
        """
        NonMatchingSplitsSizesError
        NonMatchingChecksumError
        ExpectedMoreSplits
        """,
        "the data is not what the dataset's record says",
        "upgrade datasets, and load it with download_mode='force_redownload'; for a part of it, pass "
        "verification_mode='no_checks'",
    ),
    Sign(
        "bad_data",
        "stack expects each tensor to be equal size",
        "the rows of a batch differ in size",
        "pad, truncate or resize them to one size, or use a collator that does",
    ),
    Sign(
        "bad_data",
        "UnicodeDecodeError: ",
        "a file is not in the encoding that it was read with",
        "save it as UTF-8 and open it with encoding='utf-8'; check that it is text, and not compressed",
    ),
    Sign(
        "bad_data",
        """
        UnidentifiedImageError
        image file is truncated
        Parquet magic bytes not found
        BadZipFile
        """,
        "a data file is damaged or incomplete",
        "download it again, or leave it out",
    ),
    Sign(
        "bad_data",
        """
        JSON parse error
        pandas.errors.ParserError
        JSONDecodeError:
        Error: Column…not in the dataset
        Error: Column…doesn't exist
        """,
    ),
    Sign("bad_data", "DatasetGenerationError\nArrowInvalid", is_vague=True),
]
