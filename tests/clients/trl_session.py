"""Makes the calls of TRL's server mode with TRL's own client, and prints the results as JSON."""

import json
import sys

from trl.generation import vllm_client

url, adapter = sys.argv[1:]
vllm_client.is_vllm_available = lambda **_: True  # It uses vLLM itself only for NCCL.
client = vllm_client.VLLMClient(base_url=url)
found = {"config": client.get_server_info(), "world_size": client.get_world_size()}
client.unload_lora_adapter("trl-policy-v1")
client.load_lora_adapter("trl-policy-v1", adapter)
client.model = "trl-policy-v1"
client.reset_prefix_cache()
client.reset_encoder_cache()
found["sampled"] = sampled = client.generate([[5, 6, 7], [8, 9, 10]], n=2, max_tokens=5)
found["chat"] = client.chat([[{"role": "user", "content": "a"}]], n=2, max_tokens=3)
text = sampled["prompt_ids"][0] + sampled["completion_ids"][0]
found["scored"] = client.get_sequence_logprobs([text], [3], top_logprobs=2)
try:
    client.update_named_params([("w", "float32", [1])], iter(()))
except Exception as error:
    found["refusal"] = str(error)
print(json.dumps(found))
