version: v2
modules:
  - path: protos
lint:
  use: [STANDARD]
  except:
    # The service is `Worker`, and `Exchange` carries the same `Frame` in both directions.
    - SERVICE_SUFFIX
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use: [FILE]
