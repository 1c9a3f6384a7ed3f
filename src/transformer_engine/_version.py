__version__ = "2.9.0+triton.1"
