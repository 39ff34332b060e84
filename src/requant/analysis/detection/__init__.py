"""What quantizing does to a detector: how many of its detections survive, and its mAP."""

from requant.analysis.detection.measure import Detecting, Detections, box_observer

__all__ = ["Detecting", "Detections", "box_observer"]
