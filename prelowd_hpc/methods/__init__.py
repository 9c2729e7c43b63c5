"""The built-in methods, a file each: how the model that a run trains is obtained."""
