"""SGLang's and vLLM's flags. Each is applied, passed over with a notice, or refused."""

# Playhead's flags, each with its other spellings.
ALIASES = {
    "--model-path": "--model",
    "--tokenizer-path": "--tokenizer",
    "--hf-overrides": "--json-model-override-args",
    "--convert": "--task",
    "--pooler-config": "--override-pooler-config",
    "--context-length": "--max-model-len",
    "--max-running-requests": "--max-num-seqs",
    "--max-queued-requests": "--max-num-queued-reqs",
    "--chunked-prefill-size": "--max-num-batched-tokens",
    "--gpu-memory-utilization": "--device-memory-utilization",
    "--disable-radix-cache": "--no-enable-prefix-caching --disable-radix",
    "--hicache-size": "--kv-offloading-size",
    "--disable-cuda-graph": "--enforce-eager",
    "--cuda-graph-max-bs": "--cuda-graph-max-bs-decode --max-cudagraph-capture-size",
    "--cuda-graph-bs": "--cuda-graph-bs-decode --cudagraph-capture-sizes",
    "--quantization": "-q",
    "--lora-paths": "--lora-modules --lora-path",
    "--max-loras-per-batch": "--max-loras --max-device-loras",
    "--max-loaded-loras": "--max-cpu-loras --max-host-loras",
    "--speculative-algorithm": "--spec-method",
    "--speculative-draft-model-path": "--speculative-draft-model --speculative-model --spec-model",
    "--speculative-num-steps": "--num-speculative-tokens --spec-tokens",
    "--speculative-ngram-min-match-window-size": "--ngram-prompt-lookup-min",
    "--speculative-ngram-max-match-window-size": "--ngram-prompt-lookup-max",
    "--speculative-config": "-sc",
    "--sampling-defaults": "--generation-config",
    "--random-seed": "--seed",
    "--drain-timeout": "--shutdown-timeout",
    "--log-level": "--uvicorn-log-level",
    "--api-server-count": "--tokenizer-worker-num",
    "--tp-size": "--tp --tensor-parallel-size -tp",
    "--nnodes": "-n",
    "--node-rank": "-r",
    "--dist-init-addr": "--nccl-init-addr",
    "--dp-size": "--dp --data-parallel-size -dp",
    "--pp-size": "--pipeline-parallel-size -pp",
    "--decode-context-parallel-size": "--dcp-size -dcp",
    "--ep-size": "--ep --expert-parallel-size",
    "--enable-expert-parallel": "-ep --enable-ep-moe",
    "--compilation-config": "-cc",
    "--attention-config": "-ac",
}

_DTYPES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
}
_LEVELS = {"trace": "debug", "warn": "warning"}

# Other spellings of a flag's values, in lower case.
VALUES = {
    "--convert": {"generate": "none", "embedding": "embed", "score": "classify"},
    "--dtype": _DTYPES,
    "--kv-cache-dtype": _DTYPES | dict.fromkeys(("fp8", "fp8_inc", "fp8_ds_mla"), "fp8_e4m3"),
    "--load-balance-method": dict.fromkeys(
        ("auto", "total_requests", "total_tokens", "shortest_queue"), "prefix"
    ),
    "--log-level": _LEVELS,
    "--log-level-http": _LEVELS,
    "--state-dir": dict.fromkeys(("false", "off", "no"), "none"),
    "--sampling-defaults": {"auto": "model", "vllm": "openai"},
}

# Values with which one of our flags asks for what Playhead does anyway.
UNNEEDED_VALUES = {
    **dict.fromkeys(
        ("--quantization", "--revision", "--tokenizer-path", "--chat-template", "--random-seed"),
        (("None",), "it is the default"),
    ),
    "--speculative-algorithm": (("None", "none", "NONE"), "it is the default"),
    "--disaggregation-mode": (("null",), "it is the default"),
    "--log-level-http": (("None",), "it is the default"),
    "--chat-template-content-format": (("openai",), "a template that reads parts gets them"),
    "--context-length": (("-1", "auto", "None"), "the default is the model's own"),
    "--chunked-prefill-size": (("-1", "0"), "prompts are always split, which changes no reply"),
}

# Values with which a refused flag is passed over.
_HUB_FILES = "the folder's config.json, tokenizer.json, chat template and weights are read"
IGNORED_VALUES = {
    **{(flag, "mistral"): _HUB_FILES for flag in ("--load-format", "--config-format")},
    ("--tokenizer-mode", "mistral"): _HUB_FILES,
    ("--tokenizer-mode", "deepseek_v32"): "Playhead has a chat template for this family",
    ("--tokenizer-mode", "deepseek_v4"): "Playhead has a chat template for this family",
}

# Flags that only set a variable in the environment.
ENVIRONMENT = {"--download-dir": "HF_HUB_CACHE", "--hf-token": "HF_TOKEN"}

# Switches that give some of our flags a value, unless those flags are given too.
IMPLIED = {
    "--is-embedding": "--runner=pooling",
    "--disable-uvicorn-access-log": "--log-level-http=warning",
    "--disable-frontend-multiprocessing": "--api-server-count=0",
    "--language-model-only": "--max-audio-seconds=0 --max-images=0",
    "--disable-multimodal": "--max-audio-seconds=0 --max-images=0",
}

# Below, each reason has its flags. A flag that ends in = takes one value, and one that ends in +
# any number. After = come the values with which it asks for nothing.

# Flags whose subject cannot matter here.
UNNEEDED = {
    "no code from a model's folder is ever run": "--trust-remote-code --code-revision=",
    "Playhead picks its own kernels": """
        --attention-backend= --prefill-attention-backend= --decode-attention-backend=
        --sampling-backend= --moe-runner-backend= --moe-backend= --lora-backend= --linear-backend=
        --fp8-gemm-runner-backend= --attention-config= --kernel-config= --model-impl=
        --disable-flashinfer-autotune --enable-flashinfer-autotune --enable-flashinfer
        --disable-flashinfer --enable-flashinfer-mla --enable-flashinfer-allreduce-fusion
        --triton-attention-num-kv-splits= --max-lora-chunk-size= --lora-dtype=
        --disable-cascade-attn --disable-shared-experts-fusion --specialize-active-lora
        --mm-attention-backend= --speculative-attention-mode= --speculative-moe-runner-backend=
        --speculative-draft-attention-backend= --mm-encoder-attn-backend=
        --dsa-prefill-backend= --dsa-decode-backend= --dsa-topk-backend= --dsv4-attn-backend=
        --nsa-prefill-backend= --nsa-decode-backend= --dsa-paged-mqa-logits-backend=
        --dsv4-prefill-backend= --sparse-indexer-topk-backend= --enable-dsa-fused-indexer
        --linear-attn-backend= --linear-attn-prefill-backend= --linear-attn-decode-backend=
        --linear-attn-verify-backend= --gdn-prefill-backend= --kda-prefill-backend=
        --kda-decode-backend= --mamba-backend= --mamba-prefill-backend= --mamba-ssu-algorithm=
        --fp4-gemm-runner-backend= --fp4-gemm-backend= --fp8-gemm-backend= --bf16-gemm-backend=
        --flashinfer-mxfp4-moe-precision= --flashinfer-allreduce-fusion-backend=
        --enable-aiter-allreduce-fusion --enable-fused-qk-norm-rope
        --triton-attention-reduce-in-fp32
        --speculative-dsa-topk-backend= --speculative-moe-a2a-backend=""",
    "pages, windows and recurrent states share one pool, and prefixes are cached for all": """
        --mamba-full-memory-ratio= --max-mamba-cache-size= --mamba-radix-cache-strategy=
        --mamba-scheduler-strategy= --mamba-track-interval= --mamba-max-states-per-path=
        --mamba-cache-mode= --mamba-block-size= --swa-full-tokens-ratio=
        --prefix-cache-retention-interval=""",
    "pages go to every tier as they are computed, and a request waits for those that it lacks": """
        --hicache-write-policy= --hicache-io-backend= --hicache-mem-layout=
        --hicache-storage-prefetch-policy=""",
    "blocks go from prefill to decode over TCP with a checksum, into pages that are set aside": """
        --disaggregation-transfer-backend= --disaggregation-ib-device=
        --disaggregation-enable-kv-checksum --disaggregation-decode-allocation-policy=
        --disaggregation-decode-polling-interval= --num-reserved-decode-tokens=
        --disaggregation-decode-tp= --disaggregation-decode-dp= --disaggregation-prefill-pp=
        --disaggregation-max-top-logprobs-num=""",
    "a decode server has the prefix cache and the tiers of any other": """
        --disaggregation-decode-enable-radix-cache
        --disaggregation-decode-enable-offload-kvcache""",
    "a recurrent state is always float32": """
        --mamba-ssm-dtype= --mamba-ssm-cache-dtype= --mamba-cache-dtype=
        --enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds=""",
    "video gets 400, and --mm-processor-kwargs sets how images are scaled": """
        --media-io-kwargs= --mm-process-config= --mm-feature-transport=
        --mm-enable-dp-encoder --disable-chunked-mm-input --disable-fast-image-processor
        --video-pruning-rate= --interleave-mm-strings""",
    "grammars always go through llguidance": """
        --guided-decoding-backend= --disable-outlines-disk-cache""",
    "one recording serves prefill and decode; --disable-cuda-graph turns it off": """
        --disable-decode-cuda-graph --disable-prefill-cuda-graph --disable-piecewise-cuda-graph
        --enable-piecewise-cuda-graph --cuda-graph-config= --cuda-graph-backend-decode=
        --cuda-graph-backend-prefill= --compilation-config= --optimization-level= -O= -O0 -O1 -O2
        -O3 --torch-compile-max-bs= --max-seq-len-to-capture= --performance-mode=
        --cuda-graph-sizes+ --piecewise-cuda-graph-max-tokens=""",
    "a page always holds 16 tokens": "--page-size= --block-size=",
    "it tunes the other engine's scheduler, and changes no reply": """
        --schedule-conservativeness= --max-prefill-tokens= --long-prefill-token-threshold=
        --disable-overlap-schedule --num-continuous-decode-steps= --num-scheduler-steps=
        --prefix-caching-hash-algo= --disable-chunked-prefix-cache
        --max-num-partial-prefills= --max-long-partial-prefills= --scheduler-recv-interval=
        --use-v2-block-manager --disable-async-output-proc --disable-hybrid-kv-cache-manager
        --disable-hybrid-swa-memory""",
    "the engine picks each draft's length and source, which changes no reply": """
        --speculative-disable-by-batch-size= --speculative-max-model-len=
        --speculative-draft-tensor-parallel-size= --speculative-ngram-min-bfs-breadth=
        --speculative-ngram-max-bfs-breadth= --speculative-ngram-match-type=
        --speculative-ngram-branch-length= --speculative-ngram-capacity=
        --speculative-ngram-max-trie-depth= --speculative-adaptive --speculative-adaptive-config=
        --speculative-use-rejection-sampling --enable-multi-layer-eagle""",
    "any adapter loads without it": "--fully-sharded-loras --lora-extra-vocab-size=",
    "prompts, replies and statistics are never logged": """
        --disable-log-requests --max-log-len= --disable-log-stats""",
    "Playhead has a loader of its own": """
        --use-tqdm-on-load --safetensors-load-strategy= --max-parallel-loading-workers=
        --weight-loader-disable-mmap --model-loader-extra-config=
        --weight-loader-prefetch-checkpoints --weight-loader-drop-cache-after-load
        --enable-ep-weight-filter --speculative-draft-load-format=""",
    "the server is ready when it listens": "--skip-server-warmup --warmups= --skip-mm-profiling",
    "prompts are encoded on threads": """
        --enable-tokenizer-batch-encode --renderer-num-workers= --tokenizer-pool-size=""",
    "the processes of --api-server-count detokenise too": "--detokenizer-worker-num=",
    "only playhead serve has processes for HTTP": "--api-server-count=",
    "PyTorch's own collectives are used": """
        --disable-custom-all-reduce --enable-p2p-check --enable-nccl-nvls --enable-symm-mem
        --nccl-port= --distributed-executor-backend= --all2all-backend= --moe-a2a-backend=
        --mm-encoder-tp-mode= --enable-torch-symm-mem --pre-warm-nccl --deepep-mode=
        --deepep-config=""",
}

# Switches that cannot be turned off.
ALWAYS_ON = {
    "it is always on": """
        --enable-metrics --enable-chunked-prefill --enable-mixed-chunk --enable-lora
        --enable-auto-tool-choice --enable-cache-report --enable-prompt-tokens-details
        --enable-request-id-headers --enable-server-load-tracking --async-scheduling --sleep-on-idle
        --enable-lora-overlap-loading --lora-strict-loading --enable-multimodal""",
}

# Features that Playhead lacks. No reply is the worse for that, so the server starts.
IGNORED = {
    "prompts and replies are never logged": """
        --log-requests --log-requests-level= --enable-log-requests --enable-log-outputs""",
    "requests start in order of arrival, within fair shares": "--schedule-policy=fcfs",
    "a preempted request is computed again, not swapped out": "--swap-space=0",
    "each step's tokens are sent at once": "--stream-interval=1",
    "no page of docs is served": "--enable-offline-docs",
    "/metrics has the statistics": "--decode-log-interval= --show-time-cost",
    "each POST and each failure is logged; --log-level-http warning stops that": """
        --uvicorn-access-log-exclude-prefixes+ --disable-access-log-for-endpoints=""",
    "no route frees the memory": "--enable-sleep-mode --enable-memory-saver",
    "experts stay in order on their ranks, and no tokens are sent to them": """
        --enable-eplb --eplb-config= --eplb-algorithm= --ep-num-redundant-experts=0
        --ep-dispatch-algorithm= --expert-placement-strategy= --moe-dense-tp-size=
        --enable-two-batch-overlap --enable-single-batch-overlap --enable-dbo""",
    "a sharded cache's ranks take turns by position, gather queries and swap results": """
        --dcp-comm-backend= --dcp-replicate-q-proj --dcp-q-replicate
        --dcp-kv-cache-interleave-size=1 --cp-kv-cache-interleave-size=1""",
    "queries and the head are split by --tp-size alone": """
        --enable-dp-lm-head --attn-dp-size=1 --attn-cp-size=1 --enable-prefill-cp --cp-strategy=
        --enable-nsa-prefill-context-parallel --nsa-prefill-cp-mode=""",
    "an indexer's keys are not rounded to 4 bits": """
        --enable-deepseek-v4-fp4-indexer --enable-dsa-fp4-indexer --enable-fp4-indexer""",
    "the least recently used is evicted": """
        --radix-eviction-policy=lru --device-lora-eviction-policy=lru --lora-eviction-policy=lru""",
    "the ranks' time-outs are fixed": "--dist-timeout= --distributed-timeout-seconds=",
    "JSON has at most 40 characters of white space in a row": """
        --constrained-json-max-whitespace-cnt=40""",
    "the cache of encoded images or audio has a fixed size": """
        --mm-processor-cache-gb= --mm-processor-cache-type= --disable-mm-preprocessor-cache""",
    "a draft model is loaded as the model is": "--speculative-draft-model-quantization=",
}

# Features that Playhead lacks, without which a reply, a safeguard or the deployment would differ.
REFUSED = {
    "a priority is ignored unless it is turned on": "--abort-on-priority-when-disabled",
    "structured output cannot be turned off": "--grammar-backend=xgrammar,outlines,llguidance",
    "only playhead serve runs replicas": "--dp-size=1",
    "no devices are added for prompts; --decode-context-parallel-size shards the cache": """
        --prefill-context-parallel-size=1 -pcp=1""",
    "download that revision, and give its folder": "--speculative-draft-model-revision=main",
    "media come in a request's body, or from --allowed-media-domains": """
        --allowed-local-media-path= --enable-prompt-embeds""",
    "there are no traces; /metrics has the statistics": "--otlp-traces-endpoint= --enable-trace",
    "the server calls no tool; have the client run them": "--tool-server=",
    "only safetensors and GGUF weights are read": """
        --load-format=auto,safetensors,fastsafetensors,runai_streamer,gguf
        --config-format=auto,hf""",
    "only tokenizer.json is read": """
        --tokenizer-mode=auto,hf --skip-tokenizer-init --tokenizer-revision=""",
    "give the fields of config.json to --hf-overrides": """
        --rope-scaling= --rope-theta= --disable-sliding-window --hf-config-path=""",
    "edit generation_config.json in a copy of the folder": """
        --override-generation-config={} --preferred-sampling-params={}""",
    "a prompt that is too long gets 400 without truncate_prompt_tokens": "--allow-auto-truncate",
    "hidden states come only pooled, with --runner pooling": "--enable-return-hidden-states",
    "no code from outside is ever run": """
        --enable-custom-logit-processor --logits-processors+ --middleware= --tool-parser-plugin=
        --reasoning-parser-plugin= --trust-request-chat-template""",
    "speculation never changes a reply": """
        --speculative-accept-threshold-single=1,1.0 --speculative-accept-threshold-acc=1,1.0""",
    "the weights stay on the device; leave it out": "--cpu-offload-gb=0",
    "prefixes are kept in host memory, and in the folder of --hicache-dir": """
        --enable-lmcache --kv-offloading-backend=native --hicache-storage-backend-extra-config=""",
    "weights come only from files: train an adapter, or use /update_weights_from_disk": """
        --weight-transfer-config=""",
    "use --max-total-tokens": "--num-gpu-blocks-override= --kv-cache-memory-bytes=",
    "use CUDA_VISIBLE_DEVICES": "--base-gpu-id=0 --device-ids=",
    "send stream_options.include_usage": """
        --enable-force-include-usage --stream-response-default-include-usage""",
    "each chunk of /generate holds the whole text": """
        --incremental-streaming-output --stream-output""",
    "replies are the assistant's": "--response-role=assistant",
    "a JSON schema's own x-guidance sets its white space": """
        --constrained-json-whitespace-pattern= --constrained-json-disable-any-whitespace""",
    "put a proxy in front": """
        --root-path= --fastapi-root-path= --uds= --ssl-ca-certs= --ssl-cert-reqs=0 --ssl-ciphers=
        --enable-ssl-refresh""",
}
