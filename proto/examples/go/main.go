// A reporter plugin that counts the files matching a pattern, such as devices, as an extended resource.
package main

//go:generate buf generate

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"log"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"google.golang.org/grpc"

	registration "example.com/reporter-plugin/generated/pluginregistration"
	api "example.com/reporter-plugin/generated/reporterplugin/v1alpha1"
)

const name = "go-devices"

type plugin struct {
	registration.UnimplementedRegistrationServer
	api.UnimplementedReporterPluginServer
	resource, pattern string
}

func (plugin) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: "ReporterPlugin", Name: name, SupportedVersions: []string{"v1alpha1"}}, nil
}

func (plugin) NotifyRegistrationStatus(
	_ context.Context, status *registration.RegistrationStatus,
) (*registration.RegistrationStatusResponse, error) {
	if status.PluginRegistered {
		log.Print("registered")
	} else {
		log.Print("refused: ", status.Error)
	}
	return &registration.RegistrationStatusResponse{}, nil
}

func (p plugin) GetReportContent(context.Context, *api.Empty) (*api.GetReportContentResponse, error) {
	files, err := filepath.Glob(p.pattern)
	if err != nil {
		return nil, err
	}
	amounts := map[string]int{p.resource: len(files)}
	value, err := json.Marshal(map[string]any{"capacity": amounts, "allocatable": amounts})
	if err != nil {
		return nil, err
	}
	return &api.GetReportContentResponse{Content: []*api.ReportContent{{
		GroupVersionKind: &api.GroupVersionKind{
			Group: "node.katalyst.kubewharf.io", Version: "v1alpha1", Kind: "CustomNodeResource",
		},
		Field: []*api.ReportField{{FieldType: api.FieldType_Status, FieldName: "Resources", Value: value}},
	}}}, nil
}

// The stream stays open and never sends, as some of Katalyst's do. Devices change so seldom that the next
// poll is soon enough.
func (plugin) ListAndWatchReportContent(
	_ *api.Empty, stream grpc.ServerStreamingServer[api.GetReportContentResponse],
) error {
	<-stream.Context().Done()
	return nil
}

func serve(dir string, p plugin) error {
	stopping, release := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer release()

	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	// A plugin that was killed has left its socket, which would fail the bind.
	socket := filepath.Join(dir, name+".sock")
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	// Closing the listener removes the socket.
	defer listener.Close()

	server := grpc.NewServer()
	registration.RegisterRegistrationServer(server, p)
	api.RegisterReporterPluginServer(server, p)
	// GracefulStop would wait for the reporter's stream, which never ends.
	context.AfterFunc(stopping, server.Stop)
	return server.Serve(listener)
}

func main() {
	if len(os.Args) != 4 {
		log.Fatalf("usage: %s PLUGIN_DIR RESOURCE PATTERN", os.Args[0])
	}
	if err := serve(os.Args[1], plugin{resource: os.Args[2], pattern: os.Args[3]}); err != nil {
		log.Fatal(err)
	}
}
