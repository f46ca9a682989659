"""The CPU back end. Nothing here is public: the functions of `nbquant` pick it for host arrays."""
