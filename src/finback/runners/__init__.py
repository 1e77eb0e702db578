"""The runners, which compute a model. Each lowers the same graph, and takes the same batches."""
