"""The routes for text that other vendors' clients call: OpenAI's embeddings, and Cohere's and Jina's reranking."""
