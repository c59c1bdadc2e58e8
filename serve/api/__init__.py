"""The HTTP API. A route translates its body to a `Job`, and renders its `Choice`s as a `Reply`."""
