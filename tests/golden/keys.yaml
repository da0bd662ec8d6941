version: 1
keys:
  acme:
    key: sk-acme
    adapters: [support, acme/*]
    requests_per_minute: 600
    tokens_per_minute: 100_000
  globex:
    key: [0123, "sha256:2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"]
    adapters: globex
    base_model: true
  prometheus:
    key: sk-metrics
    adapters: []
    sees_all_usage: true
