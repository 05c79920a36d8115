version: v2
lint:
  use:
    - STANDARD
  except:
    # The services are named shoal.v1.Mesh and the like.
    - SERVICE_SUFFIX
