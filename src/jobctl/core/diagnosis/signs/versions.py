"""Packages that are missing, cannot be compiled, or do not fit each other."""

from jobctl.core.diagnosis.signs.sign import QUOTE, Sign

_LIBRARIES = (
    "torch|torchvision|torchaudio|torchtext|torchao|transformers|tokenizers|accelerate|peft|trl|datasets|deepspeed|"
    "huggingface_hub|diffusers|bitsandbytes|triton|vllm|flash_attn|xformers|numpy|scipy|pyarrow|pydantic|"
    "pytorch_lightning|lightning|typing_extensions|pkg_resources|distutils|PIL"
)
_OTHER_VERSION = (
    "install the version of that library which the calling code was written for (see its requirements), or upgrade "
    "both, or change the call"
)

SIGNS = [
    Sign(
        "version_mismatch",
        """
        GLIBCXX_…not found
        CXXABI_…not found
        """,
        "the libstdc++ that was loaded is older than the one that a library was compiled against",
        "put a newer one first on LD_LIBRARY_PATH (load a newer gcc, or install conda's libstdcxx-ng), or rebuild the "
        "library with the matching compiler",
    ),
    Sign(
        "version_mismatch",
        "GLIBC_…not found",
        "a library was built for a newer glibc than the system has",
        "install an older build of it, compile it on this system, or use a container",
    ),
    Sign(
        "version_mismatch",
        "flash_attn…undefined symbol",
        "flash-attn was built for another version of torch",
        "install the flash-attn wheel for your torch, CUDA and C++ ABI, or rebuild it with "
        "`pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps flash-attn`",
    ),
    Sign(
        "version_mismatch",
        "undefined symbol: iJIT_",
        "this torch was built for an older MKL",
        "install mkl 2024.0, or a newer torch from pip",
    ),
    Sign(
        "version_mismatch",
        """
        operator torchvision::…does not exist
        Couldn't load custom C++ ops
        partially initialized module 'torchvision'
        """,
        "torchvision was built for another version of torch",
        "reinstall torch and torchvision together, in versions that match",
    ),
    Sign(
        "version_mismatch",
        """
        undefined symbol
        PyTorch version mismatch
        libtorch_…cannot open shared object
        xFormers can't load C++/CUDA extensions
        xFormers wasn't build with CUDA support
        """,
        "a compiled package was built for another version of torch, or of a library that it links to",
        "reinstall or rebuild the package that the path names, for the versions that are installed",
    ),
    Sign(
        "version_mismatch",
        """
        Numpy is not available
        compiled using NumPy 1.x cannot be run
        numpy.dtype size changed
        numpy.ndarray size changed
        multiarray failed to import
        _ARRAY_API not found
        was removed in the NumPy 2
        No module named 'numpy._core
        Unable to avoid copy while creating an array
        """,
        "a package was built for another version of NumPy",
        "upgrade the package (or torch), or install the NumPy that it was built for, most often 'numpy<2'",
    ),
    Sign(
        "version_mismatch",
        "may indicate binary incompatibility",
        "a compiled package was built for another version of the one that the message names",
        "upgrade or reinstall both together",
    ),
    Sign(
        "version_mismatch",
        """
        Descriptors cannot…be created directly
        Detected incompatible Protobuf
        """,
        "a package's generated code does not suit this version of protobuf",
        "upgrade that package, or install the protobuf that the message names",
    ),
    Sign(
        "version_mismatch",
        "no_sync context manager is incompatible with gradient partitioning",
        "this DeepSpeed refuses the no_sync that an older trainer uses",
        "upgrade transformers and accelerate, or install deepspeed 0.15.4",
    ),
    Sign(
        "version_mismatch",
        "Attempted to read a PyTorch file with version",
        "the file was saved by a newer torch",
        "upgrade torch",
    ),
    Sign(
        "version_mismatch",
        "did not match any variant of untagged enum",
        "the tokenizer's file was written by a newer version of tokenizers",
        "upgrade tokenizers and transformers",
    ),
    Sign(
        "version_mismatch",
        """
        Transformers does not recognize this architecture
        `rope_scaling` must be a dictionary with
        `rope_scaling`'s type field must be one of
        Unknown quantization type, got
        """,
        "transformers is too old for this model",
        "upgrade transformers to the version in the model's config.json, or later",
        pattern=r"KeyError: '(llama|mistral|mixtral|gemma|qwen|phi|falcon|llava|deepseek|olmo)([\d_]\w*)?'",
    ),
    Sign(
        "version_mismatch",
        "KeyError: ",
        "transformers is too old for this model",
        "upgrade transformers to the version in the model's config.json, or later",
        raised_in=r"configuration_auto\.py",
    ),
    Sign(
        "version_mismatch",
        """
        Dataset scripts are no longer supported
        Loading a dataset cached in a LocalFileSystem is not supported
        '**' can only be an entire path component
        Feature type 'List' not found
        """,
        "this version of datasets does not suit the dataset, or fsspec",
        "upgrade datasets; for a dataset with a loading script, use its Parquet files or install 'datasets<4'",
    ),
    Sign(
        "version_mismatch",
        """
        unrecognized arguments: --local-rank
        unrecognized arguments: --local_rank
        not used by the HfArgumentParser: ['--local-rank
        """,
        "the launcher passes the local rank as an option that the script does not take; torch 2 changed its spelling",
        "start with torchrun and read LOCAL_RANK from the environment, or accept both --local-rank and --local_rank",
    ),
    Sign(
        "version_mismatch",
        """
        is required for a normal functioning of this module
        we now require users to upgrade torch
        requires the latest version of bitsandbytes
        requires `accelerate>=
        requires Accelerate: `pip install
        Found an incompatible version of
        you need flash_attn package version
        """,
        QUOTE,
        "install the version that the message asks for",
        pattern=r"(Import|Runtime|Value|Assertion)Error: .*\b([Rr]equires?|[Nn]eeds?|[Uu]pgrade) "
        r".{0,60}(>=|<=|==) ?\d+\.\d",
    ),
    Sign(
        "version_mismatch",
        """
        'type' object is not subscriptable
        unsupported operand type(s) for |: 'type'
        No module named 'distutils'
        module 'collections' has no attribute
        from 'collections' (
        mutable default…use default_factory
        Dynamo is not supported on Python
        not yet supported for torch.compile
        """,
        "the code was written for another version of Python",
        "use the Python that it asks for, or a version of the package that supports yours",
        pattern=r"No module named '(imp|cgi)'",
    ),
    Sign(
        "version_mismatch",
        """
        'FieldInfo' object has no attribute
        PydanticImportError
        can't set attribute '…_token'
        Tokenizer' object has no setter
        """,
        QUOTE,
        _OTHER_VERSION,
        pattern=rf"cannot import name \S+ from '?({_LIBRARIES})\b|No module named '?({_LIBRARIES})\.\w"
        rf"|module '({_LIBRARIES})(\.[\w.]+)?' has no attribute"
        r"|(Trainer|Accelerator)\.\w+\(\) (got an unexpected keyword|takes \d+ positional)"
        r"|unexpected keyword argument '(num_items_in_batch|evaluation_strategy|dispatch_batches|cache_position)'"
        r"|'(\w*Cache|AcceleratorState|\w+Tokenizer(Fast)?)' object has no attribute",
    ),
    Sign(
        "config_mismatch",
        """
        Config.__init__() got an unexpected keyword
        Arguments.__init__() got an unexpected keyword
        are not used by the HfArgumentParser
        error: unrecognized arguments
        """,
        QUOTE,
        "correct its spelling; if that is right, it belongs to another version of the library, so install that version "
        "or use the new name",
    ),
    Sign(
        "user_code",
        "got an unexpected keyword argument",
        QUOTE,
        "correct the call; if it is a library's, the caller was written for another version of that library, so "
        "install versions that belong together",
    ),
    Sign(
        "extension_build",
        "Python.h: No such file",
        "Python's headers are missing, so an extension could not be compiled",
        "install them (python3-dev or python3-devel), or use a Python that has them, such as conda's",
    ),
    Sign(
        "extension_build",
        """
        unsupported GNU version
        with a too old version of GCC
        C++17 or later compatible compiler is required
        unrecognized command line option '-std=c++
        """,
        "the C++ compiler is too old for torch, or too new for CUDA",
        "load a gcc that both support, and set CC and CXX to it",
    ),
    Sign(
        "extension_build",
        """
        CUDA_HOME does not exist
        CUDA_HOME environment variable is not set
        No such file or directory…bin/nvcc
        nvcc: not found
        fatal error: cu….h: No such file
        cannot find -lcurand
        cannot find -lcudart
        """,
        "an extension could not be compiled without the CUDA toolkit",
        "load or install the whole toolkit in torch's CUDA version, and set CUDA_HOME to it",
        "load the CUDA toolkit that torch was built for in the profile's setup, and set CUDA_HOME to it",
    ),
    Sign(
        "extension_build",
        """
        Error building extension
        Error compiling objects for extension
        Ninja is required to
        Command '['ninja'
        Unable to JIT load
        torch_extensions…cannot open shared object
        Failed to find C compiler
        No working C++ compiler found
        Command '['which', 'c++']'
        AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'
        """,
        is_vague=True,
    ),
    Sign(
        "version_mismatch",
        "Are this object's requirements defined correctly",
        "a part of transformers could not be imported",
        "the first error of the traceback names the package at fault; most often torch and torchvision, or "
        "transformers and peft, need versions that belong together",
        is_vague=True,
    ),
    Sign(
        "missing_module",
        "cannot open shared object file",
        QUOTE,
        "install or load that library so that it is on LD_LIBRARY_PATH, or reinstall the package that needs it for the "
        "versions that you have",
        is_vague=True,
    ),
    Sign(
        "missing_module",
        "cannot import name",
        QUOTE,
        "install the version of that package which has the name, and check that no file of yours hides the package or "
        "imports it in a circle",
        is_vague=True,
    ),
    Sign(
        "missing_module",
        """
        ModuleNotFoundError:
        ImportError:
        PackageNotFoundError:
        No module named
        library but it was not found in your environment
        """,
        QUOTE,
        is_vague=True,
    ),
    Sign(
        "user_code",
        """
        object has no attribute
        AttributeError: module…has no attribute
        required positional argument
        positional arguments but
        got multiple values for
        """,
        QUOTE,
        "check the name and the object; if the call is between libraries, or into a model's own code, it was probably "
        "written for another version, so install the versions that its requirements give",
        is_vague=True,
    ),
]
