"""What quantizing does to a detector: how many of its detections survive, and its mAP."""

from requant.analysis.detection.measure import Detecting, Detections, measure_detections

__all__ = ["Detecting", "Detections", "measure_detections"]
