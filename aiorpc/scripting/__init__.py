"""Keeps the functions and classes of a script on a worker, with their state. No I/O happens here.

For each call the sender takes a `Survey` of all that the code can reach, and `versions` numbers what it
finds. A `Teacher` pickles the versions that its worker lacks as a `Lesson`, which travels ahead of the call.
The worker keeps them by number, and a `Guest` holds the script's variables there.
"""
