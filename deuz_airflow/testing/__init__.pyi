from .clock import ManualClock as ManualClock
from .records import Answer as Answer
from .records import ModelRequest as ModelRequest
from .simulator import Simulator as Simulator
from .vectors import simulated_vector as simulated_vector
from .wire import Call as Call
