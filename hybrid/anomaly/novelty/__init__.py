"""The preset `novelty`: how far the latest values are from all earlier ones, together with HTM's surprise."""
