"""What the router decides, and how it is started. `anycard_engine.router` is the running server.

offer       the models that clients may ask for, and their names
named       turns the models of the command line into files on this machine
layouts     where a model can run, with which settings, and in how much memory
eviction    which models leave to make room for another
starting    starts the router natively or in a container, in the foreground or the background
handover    turns this process into the server
"""
