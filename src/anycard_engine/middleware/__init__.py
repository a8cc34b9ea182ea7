"""What anycard adds to vLLM's HTTP server: the key check, limits, /health and a graceful stop.

patches/server-gate.patch makes vLLM call `hooks`, which installs the rest. A request then passes:

    listener, accepting     accept the connection
    connections             closes slow or surplus ones
    protocol                limits the size of the request's URL and headers
    gate, admission         check the key, the body's size and the queue, and answer /health
    vLLM's own middleware and routes

To add a route, call `app.add_api_route` at the top of `hooks.guard`. It needs the key, as every
route does. For a route that must answer without the key, put an ASGI handler in
`Admission._open_routes` instead.

To add a middleware, write an ASGI class in a module here, and wrap `stack` with it in
`hooks.guard`. It then sees only the requests that the gate admits.

tests/engine/test_gate.py tests both on vLLM's real application, without starting an engine.
"""
