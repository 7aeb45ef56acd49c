# For teams with work pools: `prefect deploy --all`. Workers need this package installed.
# Set PIPELINE_HOME, and MLFLOW_TRACKING_URI if you have a server, in the workers' environment.
name: regression-pipeline

# The code comes from the installed package, so there is nothing to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

deployments:
  - name: abalone
    entrypoint: pipeline.flows.deployments.train_from_config
    parameters:
      config: null  # or the absolute path of a TOML config, as workers see it
    work_pool:
      name: regression
    concurrency_limit: null  # File locks serialize runs; a killed run would keep Prefect's slot.
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
