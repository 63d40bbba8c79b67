version: v2
clean: true
inputs:
  - directory: ../..
    paths:
      - ../../pluginregistration
      - ../../reporterplugin
# The .proto files name no Go package, so that any module can generate its own.
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: example.com/reporter-plugin/generated
# go.mod pins both generators.
plugins:
  - local: [go, tool, protoc-gen-go]
    out: generated
    opt: paths=source_relative
  - local: [go, tool, protoc-gen-go-grpc]
    out: generated
    opt: paths=source_relative
