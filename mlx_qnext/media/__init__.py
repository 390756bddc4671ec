"""Images and video, from a file to the pixels that the vision tower reads. No MLX work."""
