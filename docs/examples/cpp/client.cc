// Calls ../tour_worker.py with nothing but generated stubs:
//
//   make && build/client 127.0.0.1:7070

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <vector>

#include "aiorpc/v1/worker.grpc.pb.h"

using aiorpc::v1::CallRequest;
using aiorpc::v1::CallResponse;
using aiorpc::v1::Worker;

namespace {

// A context serves one call.
void Prepare(grpc::ClientContext& context) {
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(30));
  if (const char* token = std::getenv("AIORPC_TOKEN")) {
    context.AddMetadata("authorization", std::string("Bearer ") + token);
  }
}

// scale(tensor([1., 2., 3.]), by=1.5)
grpc::Status Scale(Worker::Stub& worker) {
  const std::vector<float> input = {1, 2, 3};
  CallRequest request;
  request.set_name("scale");
  aiorpc::v1::Tensor& tensor = *request.add_args()->mutable_tensor();
  tensor.set_dtype("float32");
  tensor.add_shape(input.size());
  tensor.set_data(input.data(), input.size() * sizeof(float));
  (*request.mutable_kwargs())["by"].set_number(1.5);

  grpc::ClientContext context;
  Prepare(context);
  CallResponse response;
  grpc::Status status = worker.Call(&context, request, &response);
  if (!status.ok()) return status;

  const std::string& data = response.result().tensor().data();
  std::vector<float> output(data.size() / sizeof(float));
  std::memcpy(output.data(), data.data(), output.size() * sizeof(float));
  std::cout << "scale:";
  for (float value : output) std::cout << ' ' << value;
  std::cout << '\n';
  return status;
}

// for item in countdown(3)
grpc::Status Countdown(Worker::Stub& worker) {
  CallRequest request;
  request.set_name("countdown");
  request.add_args()->set_integer(3);

  grpc::ClientContext context;
  Prepare(context);
  auto reader = worker.Stream(&context, request);
  std::cout << "countdown:";
  for (CallResponse response; reader->Read(&response);) std::cout << ' ' << response.result().integer();
  std::cout << '\n';
  return reader->Finish();
}

}  // namespace

int main(int argc, char** argv) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(64 << 20);  // The most that a worker sends; the default is 4 MiB.
  const char* address = argc > 1 ? argv[1] : "127.0.0.1:7070";
  auto worker = Worker::NewStub(grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));

  grpc::Status status = Scale(*worker);
  if (status.ok()) status = Countdown(*worker);
  if (!status.ok()) std::cerr << "status " << status.error_code() << ": " << status.error_message() << '\n';
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
