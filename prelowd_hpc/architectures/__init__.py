"""The built-in neural operators: FFNO, FNO, axial attention and ResNet."""
