"""Types and numerical routines that every method uses: images, settings, flags, progress, threads and filters."""
