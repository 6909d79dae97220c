"""From a trained model to a verified bundle. It may use `importers` and the layers below."""
