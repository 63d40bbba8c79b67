version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  ignore_only:
    # Katalyst's plugin protocol and the kubelet fix these names.
    ENUM_VALUE_PREFIX: [reporterplugin]
    ENUM_VALUE_UPPER_SNAKE_CASE: [reporterplugin]
    ENUM_ZERO_VALUE_SUFFIX: [reporterplugin]
    FIELD_LOWER_SNAKE_CASE: [reporterplugin]
    PACKAGE_DIRECTORY_MATCH: [kubelet]
    PACKAGE_VERSION_SUFFIX: [kubelet, pluginregistration]
    RPC_REQUEST_RESPONSE_UNIQUE: [reporterplugin]
    RPC_REQUEST_STANDARD_NAME: [kubelet, pluginregistration, reporterplugin]
    RPC_RESPONSE_STANDARD_NAME: [kubelet, pluginregistration, reporterplugin]
    SERVICE_SUFFIX: [kubelet, pluginregistration, reporterplugin]
breaking:
  use:
    - FILE
