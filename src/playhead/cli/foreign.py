"""The one table of SGLang's and vLLM's flags. Each is ours by another name, unneeded or refused."""

# Ours, and the other spellings of each.
ALIASES = {
    "--model-path": "--model",
    "--tokenizer-path": "--tokenizer",
    "--context-length": "--max-model-len --context-len",
    "--max-running-requests": "--max-num-seqs",
    "--max-queued-requests": "--max-num-queued-reqs",
    "--chunked-prefill-size": "--max-num-batched-tokens --chunked-prefill",
    "--mem-fraction-static": "--mem-fraction --mem-frac",
    "--gpu-memory-utilization": "--device-memory-utilization",
    "--disable-radix-cache": "--no-enable-prefix-caching --disable-radix",
    "--disable-cuda-graph": "--enforce-eager",
    "--cuda-graph-max-bs": "--cuda-graph-max-bs-decode --max-cudagraph-capture-size",
    "--cuda-graph-bs": "--cuda-graph-bs-decode --cudagraph-capture-sizes",
    "--quantization": "-q",
    "--lora-paths": "--lora-modules --lora-path",
    "--max-loras-per-batch": "--max-loras --max-device-loras",
    "--max-loaded-loras": "--max-cpu-loras --max-host-loras",
    "--speculative-algorithm": "--speculative-algo",
    "--speculative-draft-model-path": "--speculative-draft-model --speculative-model --spec-model",
    "--speculative-num-steps": "--num-speculative-tokens --spec-tokens",
    "--speculative-config": "-sc",
    "--sampling-defaults": "--generation-config",
    "--random-seed": "--seed",
    "--drain-timeout": "--shutdown-timeout",
    "--log-level": "--uvicorn-log-level",
    "--tp-size": "--tp --tensor-parallel-size -tp",
    "--dist-init-addr": "--nccl-init-addr",
    "--dp-size": "--dp --data-parallel-size -dp",
    "--pp-size": "--pipeline-parallel-size -pp",
    "--compilation-config": "-cc",
}

# Other spellings of a flag's values.
VALUES = {
    "--dtype": {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32"},
    "--load-balance-method": dict.fromkeys(
        ("auto", "total_requests", "total_tokens", "shortest_queue"), "prefix"
    ),
    "--log-level": {"trace": "debug", "warn": "warning"},
    "--sampling-defaults": {"auto": "model", "vllm": "openai"},
}

# Values with which one of our flags asks for what Playhead does anyway.
UNNEEDED_VALUES = {
    "--context-length": (("-1", "auto"), "the default is the model's own"),
    "--kv-cache-dtype": (("bfloat16", "bf16"), "the cache is float16, which is more exact"),
    "--chunked-prefill-size": (("-1", "0"), "prompts are always split, which changes no reply"),
}

# These only set a variable in the environment.
ENVIRONMENT = {"--download-dir": "HF_HUB_CACHE", "--hf-token": "HF_TOKEN"}

# Below, a flag that ends in = takes one value, and one that ends in + any number.

# Why each cannot matter here.
UNNEEDED = {
    "no code from a model's folder is ever run": """
        --trust-remote-code --trust-remote --code-revision=""",
    "Playhead picks its own kernels": """
        --attention-backend= --prefill-attention-backend= --decode-attention-backend=
        --sampling-backend= --moe-runner-backend= --moe-backend= --lora-backend= --linear-backend=
        --fp8-gemm-runner-backend= --attention-config= --kernel-config= --model-impl=
        --disable-flashinfer-autotune --enable-flashinfer-autotune --enable-flashinfer
        --triton-attention-num-kv-splits= --max-lora-chunk-size= --lora-dtype=""",
    "structured output always goes through llguidance": """
        --grammar-backend= --guided-decoding-backend= --constrained-json-max-whitespace-cnt=""",
    "one recording serves prefill and decode; --disable-cuda-graph turns it off": """
        --disable-decode-cuda-graph --disable-prefill-cuda-graph --disable-piecewise-cuda-graph
        --enable-piecewise-cuda-graph --cuda-graph-config= --cuda-graph-backend-decode=
        --cuda-graph-backend-prefill= --compilation-config= --optimization-level= -O= -O0 -O1 -O2
        -O3 --torch-compile-max-bs= --max-seq-len-to-capture= --performance-mode=""",
    "a page always holds 16 tokens": "--page-size= --block-size=",
    "it is always on": """
        --enable-metrics --enable-prefix-caching --enable-chunked-prefill --enable-mixed-chunk
        --enable-lora --enable-auto-tool-choice --enable-cache-report --enable-prompt-tokens-details
        --enable-request-id-headers --enable-server-load-tracking --async-scheduling --sleep-on-idle
        --enable-lora-overlap-loading --lora-strict-loading
        --language-model-only --disable-multimodal""",
    "answers never vary with the batch on the cpu backend, and it is no switch on a device": """
        --enable-deterministic-inference""",
    "requests run in order of arrival, which changes no reply": """
        --schedule-policy= --scheduling-policy= --schedule-conservativeness= --max-prefill-tokens=
        --long-prefill-token-threshold= --disable-overlap-schedule --num-continuous-decode-steps=
        --num-scheduler-steps= --enable-priority-scheduling --stream-interval=
        --radix-eviction-policy= --prefix-caching-hash-algo= --disable-chunked-prefix-cache""",
    "any adapter loads without it": """
        --fully-sharded-loras --lora-extra-vocab-size=
        --device-lora-eviction-policy= --lora-eviction-policy=""",
    "a preempted request is computed again, not swapped out": "--swap-space=",
    "prompts and replies are never logged; --log-level sets the rest": """
        --log-requests --log-requests-level= --enable-log-requests --disable-log-requests
        --enable-log-outputs --max-log-len= --disable-log-stats --decode-log-interval=
        --log-level-http= --disable-uvicorn-access-log --show-time-cost --use-tqdm-on-load
        --uvicorn-access-log-exclude-prefixes+ --disable-access-log-for-endpoints=""",
    "--reasoning-parser turns it on": "--enable-reasoning",
    "there is no route that frees the memory": "--enable-sleep-mode --enable-memory-saver",
    "the server is ready when it listens": "--skip-server-warmup --warmups=",
    "prompts are encoded on threads": """
        --tokenizer-worker-num= --detokenizer-worker-num= --api-server-count=
        --enable-tokenizer-batch-encode --renderer-num-workers=""",
    "PyTorch's own collectives are used": """
        --disable-custom-all-reduce --enable-p2p-check --enable-nccl-nvls --enable-symm-mem
        --nccl-port= --distributed-executor-backend= --dist-timeout=""",
    "it would only move the same work between devices": """
        --enable-expert-parallel -ep --ep-size= --ep= --enable-dp-attention""",
    "there are no images": """
        --limit-mm-per-prompt= --mm-processor-cache-gb= --mm-attention-backend=
        --skip-mm-profiling""",
    "at most 20 top logprobs are given": "--max-logprobs=",
}

# What each would need, and after = the values with which it asks for nothing.
REFUSED = {
    "only playhead serve runs replicas": "--dp-size=1",
    "use --dist-init-addr HOST:PORT": "--master-addr= --master-port=",
    "layers are not split over devices": "--pp-size=1",
    "only safetensors weights are read": """
        --load-format=auto,safetensors,fastsafetensors --config-format=auto,hf""",
    "only tokenizer.json is read": """
        --tokenizer-mode=auto,hf --skip-tokenizer-init --tokenizer-revision=""",
    "edit config.json in a copy of the folder": """
        --json-model-override-args={} --hf-overrides={} --rope-scaling= --rope-theta=
        --disable-sliding-window --hf-config-path=""",
    "edit generation_config.json in a copy of the folder": """
        --override-generation-config={} --preferred-sampling-params={}""",
    "a prompt that is too long gets 400": "--allow-auto-truncate",
    "only text is generated": """
        --is-embedding --task=auto,generate --runner=auto,generate --convert=auto,none""",
    "logprobs are the model's own": "--logprobs-mode=raw_logprobs --return-tokens-as-token-ids",
    "no code from outside is ever run": """
        --enable-custom-logit-processor --logits-processors+ --middleware= --tool-parser-plugin=
        --reasoning-parser-plugin= --trust-request-chat-template""",
    "speculation never changes a reply": """
        --speculative-accept-threshold-single=1,1.0 --speculative-accept-threshold-acc=1,1.0""",
    "the weights and the cache stay on one device": """
        --cpu-offload-gb=0 --enable-hierarchical-cache --enable-lmcache --kv-transfer-config=
        --disaggregation-mode=null --kv-offloading-size=""",
    "use --max-total-tokens": "--num-gpu-blocks-override= --kv-cache-memory-bytes=",
    "use CUDA_VISIBLE_DEVICES": "--base-gpu-id=0 --device-ids=",
    "send stream_options.include_usage": """
        --enable-force-include-usage --stream-response-default-include-usage""",
    "each chunk of /generate holds the whole text": """
        --incremental-streaming-output --stream-output""",
    "a message's parts are joined into a string": "--chat-template-content-format=auto,string",
    "replies are the assistant's": "--response-role=assistant",
    "a JSON schema's own x-guidance sets its white space": """
        --constrained-json-whitespace-pattern= --constrained-json-disable-any-whitespace
        --structured-outputs-config={}""",
    "put a proxy in front": """
        --root-path= --fastapi-root-path= --uds= --ssl-ca-certs= --ssl-cert-reqs=0""",
}
