"""Reading msServiceProfiler's files without disturbing their writer."""
