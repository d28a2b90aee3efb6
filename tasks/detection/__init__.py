"""Object detection and instance segmentation with Mask R-CNN or Cascade Mask R-CNN."""
