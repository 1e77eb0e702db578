"""Load-tests any OpenAI-compatible server, with the metrics of vLLM's benchmark_serving."""
