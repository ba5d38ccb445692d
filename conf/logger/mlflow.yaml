# MLflow. Additional keys are passed to Lightning's MLFlowLogger.
mlflow:
  _target_: reglab.training.loggers.MLflow
  experiment_name: reglab
  tracking_uri: null  # null is mlflow.db in the output directory
