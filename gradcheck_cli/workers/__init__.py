"""The processes that run ops. `isolation` starts and watches them from outside."""
