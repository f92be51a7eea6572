"""Mistakes in training a model: indices, tokenizers, precision and settings."""

from jobctl.core.diagnosis.signs.sign import QUOTE, Sign

_LABELS = (
    "make the number of classes (num_labels, or the vocabulary's size) greater than the largest label, and number the "
    "labels from 0; only the ignore_index, usually -100, may be negative"
)

SIGNS = [
    Sign(
        "index_out_of_range",
        "IndexError: Target…is out of bounds",
        "the label {gap} is outside the model's classes",
        _LABELS,
    ),
    Sign(
        "index_out_of_range",
        """
        t >= 0 && t < n_classes
        cur_target >= 0 && cur_target < n_classes
        nll_loss…kernel…Assertion
        Class values must be smaller than num_classes
        Class values must be non-negative
        """,
        "a label is outside the model's classes",
        _LABELS,
        pattern=r"\bTarget -?\d+ is out of bounds",
    ),
    Sign(
        "index_out_of_range",
        """
        srcIndex < srcSelectDimSize
        indexSelectLargeIndex: block
        indexSelectSmallIndex: block
        Padding_idx must be within num_embeddings
        index out of range in self
        vectorized gather kernel index out of bounds
        index out of range: Tried to access index
        """,
        "a token id or a position is beyond its embedding table",
        "after adding tokens, a padding token too, call model.resize_token_embeddings(len(tokenizer)); use the model's "
        "own tokenizer; and truncate inputs to the model's maximum length",
        "add tokens through model.special_tokens, or resize the embeddings yourself; use the model's own tokenizer; "
        "and keep training.max_length within the model's positions",
    ),
    Sign(
        "index_out_of_range",
        "",
        "an input seems to be longer than the model's positions",
        "truncate inputs to the model's maximum length (truncation=True, max_length)",
        pattern=r"tensor (a )?\(\d+\) must match the (existing size|size of tensor b) "
        r"\((77|512|514|1024)\) at .* dimension 1",
        is_vague=True,
    ),
    Sign(
        "index_out_of_range",
        """
        input_val >= zero && input_val <= one
        target_val >= zero && target_val <= one
        input >= 0. && input <= 1.
        all elements of input should be between 0 and 1
        all elements of target should be between 0 and 1
        """,
        "binary cross-entropy got a value outside 0 to 1, or NaN",
        "use BCEWithLogitsLoss or apply a sigmoid, keep the targets between 0 and 1, and check the outputs for NaN",
    ),
    Sign(
        "index_out_of_range",
        """
        Assertion…index out of bounds
        Assertion…indexValue >= 0
        Assertion…idx_dim >= 0
        RuntimeError: index…is out of bounds for dimension
        """,
        "an index into a tensor is out of range, such as a label, a token id or a position",
    ),
    Sign(
        "precision",
        "probability tensor contains either",
        "the model's outputs held NaN or infinity when it sampled",
        "run the model in bf16 or fp32 instead of fp16; check that training has not diverged, and that the temperature "
        "is not near 0",
    ),
    Sign(
        "index_out_of_range",
        """
        device-side assert triggered
        cudaErrorAssert
        """,
        "a check failed on the GPU, nearly always for a label, a token id or a position that is out of range",
        is_vague=True,
    ),
    Sign(
        "tokenizer",
        """
        does not have a padding token
        if no padding token is defined
        pad_token_id has to be defined
        make sure that `pad_token_id` is defined
        Padding is enabled, but the tokenizer is not configured with a padding token
        """,
        "the tokenizer or the model has no padding token",
        "set tokenizer.pad_token = tokenizer.eos_token, and model.config.pad_token_id = tokenizer.pad_token_id",
        "name one in model.special_tokens, as {pad_token: <pad>}; in your own program, set tokenizer.pad_token and "
        "model.config.pad_token_id",
    ),
    Sign(
        "tokenizer",
        """
        chat_template is not set
        chat_template is null
        does not have a chat template
        No chat template is set
        must provide a chat template
        """,
        "the tokenizer has no chat template, as is usual for a base model",
        "set tokenizer.chat_template, or the template in your trainer's settings, or use the instruct model's "
        "tokenizer",
        "set model.chat_template (tokenizer.chat_template in your own program), or use the instruct model",
    ),
    Sign(
        "tokenizer",
        """
        Conversation roles must alternate
        roles must alternate user/assistant
        System role not supported
        Only user and assistant roles are supported
        """,
        "the chat template refuses the roles of a conversation",
        "have user and assistant take turns, and fold a system prompt that the model lacks into the first user turn",
    ),
    Sign(
        "tokenizer",
        """
        Unable to create tensor, you should probably activate
        ValueError: expected sequence of length…at dim
        """,
        "the rows of a batch differ in length, or hold something other than numbers",
        "tokenize with truncation and padding, or use a collator that pads the labels too; remove the text columns",
    ),
    Sign(
        "tokenizer",
        """
        TextEncodeInput must be
        TextInputSequence must be str
        text input must…of type
        is not valid. Should be a string, a list/tuple of strings
        You need to specify either `text` or `text_target`
        """,
        "the tokenizer was given something that is not text, such as None or NaN",
        "drop or fill the empty rows, and pass it strings or lists of strings",
    ),
    Sign(
        "tokenizer",
        "You should supply an encoding or a list of encodings",
        "the collator got rows without input_ids",
        "tokenize the dataset before training, and check that its columns are not removed (remove_unused_columns)",
    ),
    Sign(
        "tokenizer",
        "batched generation with padding_side='right'",
        "the model needs its batches padded on the left",
        "set tokenizer.padding_side = 'left', or use_cache=False while training and evaluating",
    ),
    Sign(
        "tokenizer",
        """
        Couldn't instantiate the backend tokenizer
        make sure you have sentencepiece installed
        Converting from Tiktoken failed
        Converting from SentencePiece and Tiktoken failed
        """,
        "the tokenizer's files could not be converted",
        "install sentencepiece, protobuf and tiktoken, and check that the tokenizer's files are all there",
    ),
    Sign(
        "tokenizer",
        "Tokenizer class…does not exist or is not currently imported",
        "this version of transformers does not know the tokenizer's class",
        "upgrade transformers, pass trust_remote_code=True if the model brings its own class and you trust it, or "
        "correct tokenizer_class in tokenizer_config.json",
    ),
    Sign(
        "tokenizer",
        """
        Can't load tokenizer for
        sentencepiece_processor.cc
        could not parse ModelProto
        TypeError: not a string
        """,
        "the tokenizer's files are missing or damaged",
        "check the path or name, that the hub can be reached, and that the tokenizer's files are there in full; "
        "a checkpoint may lack them, so load the base model's tokenizer",
        is_vague=True,
    ),
    Sign(
        "tokenizer",
        """
        not available when using Python-based tokenizers
        not available when using Python based tokenizers
        is not available when using non-fast tokenizers
        return_offset_mapping is not available
        """,
        "this needs a fast tokenizer",
        "load it with AutoTokenizer and use_fast=True",
    ),
    Sign(
        "tokenizer",
        """
        out of range integral type conversion attempted
        piece id is out of range
        OverflowError: number too small to fit in target type
        can't convert negative int to unsigned
        """,
        "the tokenizer was asked to decode an id that it does not have, such as -100",
        "replace -100 with tokenizer.pad_token_id in predictions and labels before decoding, and use the model's own "
        "tokenizer",
    ),
    Sign(
        "tokenizer",
        """
        eos_token…is not found in the vocabulary
        pad_token…is not found in the vocabulary
        """,
        "a special token in the settings is not in the vocabulary",
        "name a token that the tokenizer has, or add it; with Unsloth, import it before trl",
    ),
    Sign(
        "tokenizer",
        """
        Non-consecutive added token
        Wrong index found for
        """,
        "the ids of the tokenizer's added tokens do not follow its vocabulary",
        "upgrade transformers, or take the tokenizer's files afresh from the base model",
    ),
    Sign(
        "tokenizer",
        "Error: Already borrowed",
        "several threads used one fast tokenizer at once",
        "give each thread its own tokenizer, or load it with use_fast=False",
    ),
    Sign(
        "tokenizer",
        "jinja2.exceptions.",
        QUOTE,
        "give the chat template what it expects, usually a list of messages with `role` and `content`",
        is_vague=True,
    ),
    Sign(
        "tokenizer",
        """
        Image features and image tokens do not match
        Mismatch in `image` token count
        """,
        "a row has another number of image tokens than its images need",
        "raise the maximum length so that none is cut off, and give each image one placeholder",
    ),
    Sign(
        "tokenizer",
        "RecursionError",
        "the tokenizer's special tokens are empty or unknown, as in files for an older transformers",
        "use an up-to-date copy of the tokenizer, or set unk_token, bos_token and eos_token",
        raised_in=r"tokenization_",
    ),
    Sign(
        "tokenizer",
        "process just got forked, after parallelism has already been used",
        "a process forked after a fast tokenizer had started its threads",
        "set TOKENIZERS_PARALLELISM=false; this is only a warning, so a failure has another cause",
        is_vague=True,
        is_often_harmless=True,
    ),
    Sign(
        "tokenizer",
        "Could not find response key",
        "the collator cannot find the response template among the tokens",
        "give it the template's token ids as they are in context, and check that truncation has not cut it off",
    ),
    Sign(
        "tokenizer",
        "Token indices sequence length is longer than the specified maximum",
        "an input is longer than the model's maximum length",
        "tokenize with truncation=True and a max_length, or split long texts",
        is_vague=True,
        is_often_harmless=True,
    ),
    Sign(
        "loss_diverged",
        """
        loss scale already at minimum
        Minimum loss scale reached
        """,
        "the gradients keep overflowing in fp16",
    ),
    Sign(
        "loss_diverged",
        """
        returned nan values in its
        for gradients from `parameters` is non-finite
        """,
        pattern=r"Error: .*(\b[Ll]oss\b.*\b(NaN|nan|inf)\b|\b(NaN|nan)\b.*\b(loss|grad))"
        r"|(?<![a-z_])loss'?\"?[:=] ?'?nan\b|\b[Ll]oss is (nan|NaN)\b",
    ),
    Sign(
        "loss_diverged",
        "'loss': 0.0, 'grad_norm': nan",
        "the gradients are NaN, and the trainer shows a NaN loss as 0",
        is_often_harmless=True,
    ),
    Sign(
        "precision",
        """
        to unscale FP16 gradients
        _amp_foreach_non_finite_check_and_unscale…not implemented for
        """,
        "fp16 mixed precision needs the trainable weights in fp32",
        "load the model in fp32, or cast the trainable parameters (such as LoRA's) to it; or train with bf16, not fp16",
        "set model.dtype: float32, or train with training.bf16; in your own program, keep trainable weights in fp32",
    ),
    Sign(
        "precision",
        "FlashAttention only support…fp16 and bf16",
        "FlashAttention was given fp32 tensors",
        "load the model in bf16 or fp16, or turn on mixed precision; or use attn_implementation='sdpa'",
    ),
    Sign(
        "precision",
        """
        not implemented for 'Half'
        not implemented for 'BFloat16'
        unsupported ScalarType BFloat16
        Type fp16 is not supported
        fp16 mixed precision requires a GPU
        Mixed precision training with AMP or APEX
        """,
        "an operation does not exist in 16 bits on this device, or in this version of torch",
        "check that the model is on a GPU, and use fp32 on the CPU; otherwise cast with .float() there, or upgrade "
        "torch",
    ),
    Sign(
        "precision",
        """
        value cannot be converted to type…Half without overflow
        """,
        "a constant, such as a mask's -1e9, is too large for fp16",
        "use torch.finfo(dtype).min, or train in bf16",
    ),
    Sign(
        "precision",
        "are unsafe to autocast",
        "this loss cannot run in mixed precision",
        "use BCEWithLogitsLoss, without the sigmoid",
    ),
    Sign(
        "precision",
        """
        expected scalar type Long but found
        but found Long
        to have one of the following scalar types: Long
        nll_loss…not implemented for
        can't be cast to the desired output type Long
        Found dtype Long but expected
        """,
        "integers and floating-point numbers were mixed up",
        "token ids and class labels must be .long(), and other inputs and the targets of a regression .float()",
    ),
    Sign(
        "precision",
        """
        expected scalar type…but found
        must have the same dtype
        to have the same dtype, but got
        Found dtype…but expected
        Input type (…should be the same
        requires the source and destination dtypes match
        Must flatten tensors with uniform dtype
        to have the same dtype as
        should have the same dtype
        Expected attn_mask dtype to be
        """,
        "tensors of two dtypes were mixed",
        is_vague=True,
    ),
    Sign(
        "precision",
        "of floating point…dtype can require gradients",
        "quantized or integer weights were made trainable",
        "leave them frozen, and train adapters such as LoRA",
    ),
    Sign(
        "config_mismatch",
        """
        At most one of fp16 and bf16
        bfloat16 and fp16 modes cannot be simultaneously enabled
        """,
        "both fp16 and bf16 are on",
        "turn one off, in the arguments and in DeepSpeed's config alike",
    ),
    Sign(
        "config_mismatch",
        "DeepSpeed config values that mismatch",
        "DeepSpeed's config contradicts the trainer's arguments",
        'set the values that the message lists to "auto" in DeepSpeed\'s config',
    ),
    Sign(
        "config_mismatch",
        "Check batch related parameters",
        "DeepSpeed's train_batch_size is not the micro-batch times the accumulation steps times the ranks",
        'set the three to "auto", or make them agree; if the message counts too few ranks, start with a distributed '
        "launcher, and install versions of DeepSpeed, accelerate and transformers that belong together",
    ),
    Sign(
        "config_mismatch",
        """
        checkpoint being loaded used a DP
        ZeRO partitions but the current DP world size
        """,
        "the ZeRO checkpoint was saved by another number of ranks",
        "resume on as many GPUs as saved it, convert it to a universal checkpoint, or load only its weights",
    ),
    Sign(
        "config_mismatch",
        """
        copying a param with shape torch.Size([0])
        'weight' must be 2-D
        """,
        "the weights are still sharded by ZeRO-3 or FSDP",
        "gather them before they are used or saved (stage3_gather_16bit_weights_on_model_save, or zero_to_fp32.py), "
        "and "
        "call the wrapped model",
    ),
    Sign(
        "config_mismatch",
        """
        size mismatch for…embed_tokens
        size mismatch for…lm_head
        size mismatch for…word_embeddings
        """,
        "the checkpoint's embeddings have another size than the model's",
        "add the same tokens and call model.resize_token_embeddings before loading, and check that it is the same base "
        "model",
    ),
    Sign(
        "config_mismatch",
        """
        size mismatch for
        You set `ignore_mismatched_sizes` to `False`
        Trying to set a tensor of shape
        """,
        "the checkpoint's weights have other shapes than the model's",
        "build the model as it was when it was saved (size, classes, vocabulary, LoRA's rank); for a new head, pass "
        "ignore_mismatched_sizes=True or leave those weights out",
    ),
    Sign(
        "config_mismatch",
        """
        Missing key(s) in state_dict
        Unexpected key(s) in state_dict
        Error(s) in loading state_dict
        Missing key in checkpoint state_dict
        The state dictionary of the model you are trying to load is corrupted
        """,
        "the checkpoint's weights do not match the model's",
        "build the same model, with the same library versions, as saved it; strip a prefix such as `module.` or "
        "`_orig_mod.` from the keys; pass strict=False only for keys that you know do not matter",
        is_vague=True,
    ),
    Sign(
        "config_mismatch",
        """
        loaded state dict contains a parameter group
        loaded state dict has a different number of parameter groups
        """,
        "the checkpoint's optimizer was made for other parameters",
        "train the same parameters as when it was saved, or load only the weights",
    ),
    Sign(
        "config_mismatch",
        """
        Target modules…not found in the base model
        Please specify `target_modules`
        Target module…is not supported
        """,
        "LoRA's target modules do not suit this model",
        "set target_modules to linear layers that print(model) shows, or to 'all-linear'",
        "set target_modules under model.lora to linear layers that the model has, or to all-linear",
    ),
    Sign(
        "config_mismatch",
        "You cannot perform fine-tuning on purely quantized models",
        "a quantized model cannot be trained without adapters",
        "add LoRA adapters, or load the model without quantization",
    ),
    Sign(
        "config_mismatch",
        """
        is not supported for `4-bit`
        is not supported for `8-bit`
        """,
        "a quantized model was moved or cast",
        "remove the call of .to() or .cuda(); if a library makes it, install versions of transformers, accelerate and "
        "bitsandbytes that belong together",
    ),
    Sign(
        "config_mismatch",
        """
        pass the argument `trust_remote_code=True`
        set the option `trust_remote_code=True`
        """,
        "the model or dataset needs to run its own code",
        "pass trust_remote_code=True, if you trust its authors",
        "if you trust its authors, set model.trust_remote_code: true (trust_remote_code=True in your own program)",
    ),
    Sign(
        "config_mismatch",
        """
        max_steps has to be specified
        max_steps must be set to a positive value
        """,
        "a streamed dataset has no length",
        "set max_steps",
    ),
    Sign(
        "config_mismatch",
        """
        load_best_model_at_end requires
        ZeRO-Offload with a client provided optimizer
        You cannot specify an optimizer in the config file and in the code
        Unrecognized configuration class
        does not support Flash Attention
        does not support gradient checkpointing
        """,
        QUOTE,
    ),
    Sign(
        "user_code",
        "does not require grad and does not have a grad_fn",
        "the loss does not depend on any trainable parameter",
        "with LoRA or frozen layers and gradient checkpointing, call model.enable_input_require_grads() or pass "
        "use_reentrant=False; otherwise look for no_grad, detach or a wholly frozen model",
    ),
    Sign(
        "user_code",
        """
        optimizer got an empty parameter list
        No inf checks were recorded for this optimizer
        """,
        "the optimizer has no parameter that gets a gradient",
        "make it from the trainable parameters of the model that runs; load an adapter with is_trainable=True",
    ),
    Sign(
        "user_code",
        "The model did not return a loss from the inputs",
        "the model got no labels, or has no head that computes a loss",
        "give each batch a `labels` column, and load a class with a head, such as AutoModelForCausalLM",
    ),
    Sign(
        "user_code",
        """
        Expected all tensors to be on the same device
        Input type (torch.FloatTensor) and weight type (torch.cuda.
        Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor
        indices should be either on cpu or on the same device
        Calculated loss must be on the original device
        """,
        "tensors on two devices were mixed",
        "move the model and every input to the rank's own device; do not train with device_map='auto' under a "
        "distributed launcher",
    ),
    Sign(
        "user_code",
        "Cannot copy out of meta tensor",
        "some weights were never loaded, or were offloaded for want of memory",
        "load without device_map='auto' and low_cpu_mem_usage, on a GPU that holds the model, and check that the "
        "checkpoint has every weight",
    ),
    Sign(
        "user_code",
        "has been modified by an inplace operation",
        "a tensor that the backward pass needs was changed in place",
        "torch.autograd.set_detect_anomaly(True) shows which; with two forward passes under DDP, set "
        "broadcast_buffers=False",
    ),
    Sign(
        "user_code",
        "Trying to backward through the graph a second time",
        "backward ran twice through one graph",
        "detach what is kept from one step to the next, or sum the losses and call backward once",
    ),
    Sign(
        "user_code",
        """
        Recomputed values for the following tensors have different metadata
        different number of tensors was saved during the original forward
        """,
        "gradient checkpointing recomputed something other than the first pass",
        "set use_cache=False and keep the forward pass free of side effects; with ZeRO-3, pass use_reentrant=True",
    ),
    Sign(
        "user_code",
        "grad can be implicitly created only for scalar outputs",
        "the loss is not a single number",
        "call loss.mean() before backward; DataParallel returns one loss for each GPU",
    ),
    Sign(
        "user_code",
        "Expected more than 1 value per channel when training",
        "batch normalisation got a batch of one row",
        "use a larger batch on each GPU, and drop_last=True",
    ),
    Sign(
        "user_code",
        """
        to match target batch_size
        must be the same as input size
        shapes cannot be multiplied
        must match the size of tensor
        is invalid for input of size
        """,
        QUOTE,
        "print the shapes at the traceback's last line, and check that the inputs, the labels and the model's head "
        "fit each other",
        is_vague=True,
    ),
]
