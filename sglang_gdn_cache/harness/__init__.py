"""Internal tools that launch servers, send them traffic and judge their answers."""
