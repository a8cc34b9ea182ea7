"""The server of `anycard router`. It runs in the engine's Python, and imports no torch or vLLM.

Each loaded model is an ordinary engine on a private Unix socket. A request passes:

    server      accepts it under the limits of `anycard_engine.middleware`
    app         checks its key, and finds its route
    exchange    cancels the work if the client leaves, and words failures in the client's API
    proxy       takes OpenAI's and Anthropic's requests; `ollama` translates Ollama's
    upstream    sends it to the model's engine
    pool        loads that engine if need be, and unloads others

`anycard.serve.router` decides what fits where.
"""
