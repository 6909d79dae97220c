-- For wrk: POST the bodies in the file named after "--", in turn. In a .jsonl file, each is a line. In any other, each
-- follows a line with its size and its Inference-Header-Content-Length.
local requests, sent = {}, 0

function init(args)
  local file = assert(io.open(args[1], "rb"))
  for line in file:lines() do
    local body, headers = line, { ["Content-Type"] = "application/json" }
    if not args[1]:match("%.jsonl$") then
      local size, json_size = line:match("(%d+) (%d+)")
      body, headers = file:read(tonumber(size)), { ["Inference-Header-Content-Length"] = json_size }
    end
    requests[#requests + 1] = wrk.format("POST", nil, headers, body)
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format('{"rate": %f, "p50_ms": %f, "p99_ms": %f, "failures": %d}\n',
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
