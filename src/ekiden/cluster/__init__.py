"""Starting and supervising workers."""
