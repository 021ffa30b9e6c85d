from .clock import ManualClock as ManualClock
from .records import Answer as Answer
from .records import ModelRequest as ModelRequest
from .simulator import Simulator as Simulator
from .wire import Call as Call
