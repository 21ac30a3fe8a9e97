# On Debian: apt-get install g++ make pkg-config libgrpc++-dev protobuf-compiler-grpc
# In a copy of this folder: make PROTOS=/where/aiorpc/has/its/protos

PROTOS ?= ../../../protos
BUILD ?= build

sources := $(addprefix $(PROTOS)/aiorpc/v1/,call.proto exchange.proto worker.proto)
stubs := $(addprefix $(BUILD)/aiorpc/v1/,call.pb.cc exchange.pb.cc worker.pb.cc worker.grpc.pb.cc)

$(BUILD)/client: client.cc $(sources)
	mkdir -p $(BUILD)
	protoc -I$(PROTOS) --cpp_out=$(BUILD) --grpc_out=$(BUILD) \
	  --plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin) $(sources)
	$(CXX) -std=c++17 $(CXXFLAGS) -I$(BUILD) client.cc $(stubs) -o $@ $$(pkg-config --cflags --libs grpc++ protobuf)
