"""`anycard chat`: a conversation with any OpenAI-compatible server.

finding       chooses the server and the model, and starts one if none has it
client        streams one answer
thoughts      takes reasoning out of an answer's text
conversation  keeps the turns, and drops old ones when the context is full
display       prints an answer as it arrives
session       puts those together, for one question or for many
repl          reads messages and slash commands at a terminal
"""
