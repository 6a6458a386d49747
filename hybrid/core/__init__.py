"""An op's declaration, and the path of its calls: choice, dispatch, plans, autograd and tracing."""
