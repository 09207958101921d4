"""What `import onnxruntime` finds while it is redirected."""

from corten.onnxruntime._redirect import take_over

take_over()
