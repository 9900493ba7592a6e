"""CT and MR volumes. MONAI and nibabel are imported only once a volume is read."""
