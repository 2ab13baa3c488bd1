"""The Beam transforms, for the jobs in `pipeline` and for a pipeline of one's own."""

from linucb.io.options import Reading, Training
from transforms.join import DropDuplicates, JoinRewards
from transforms.learn import LearnArms
from transforms.read import ReadEvents, ReadRequests, ReadRewards
from transforms.read_model import ReadModel
from transforms.score import ScoreRequests
from transforms.write import WriteDecisions, WriteRejected
from transforms.write_model import WriteModel

__all__ = [
    "DropDuplicates",
    "JoinRewards",
    "LearnArms",
    "ReadEvents",
    "ReadModel",
    "ReadRequests",
    "ReadRewards",
    "Reading",
    "ScoreRequests",
    "Training",
    "WriteDecisions",
    "WriteModel",
    "WriteRejected",
]
