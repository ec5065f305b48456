-- Splits TCP streams into frames, and pairs each response with its request.
local hrpc = Proto("hrpc", "Hadoop RPC")

local PREAMBLE, PREAMBLE_SIZE = "hrpc\9", 7
local MAX_FRAME_SIZE = 0x20000000
local MAX_START_SIZE = 19 -- the frame length, the header length, and the header fields that identify a frame
local SASL_ID, CONTEXT_ID, PING_ID = -33, -3, -4
local WRITABLE_KIND, SASL_WRAP_STATE = 1, 5
local STATUSES = { [0] = "SUCCESS", "ERROR", "FATAL" }
local CONTROL_FRAMES = {
  [SASL_ID] = { type = "sasl", message_name = "hadoop.common.RpcSaslProto" },
  [CONTEXT_ID] = { type = "context", message_name = "hadoop.common.IpcConnectionContextProto" },
  [PING_ID] = { type = "ping" },
}

local fields = {
  type = ProtoField.string("hrpc.type", "Type"),
  call_id = ProtoField.int32("hrpc.call_id", "Call id"),
  protocol = ProtoField.string("hrpc.protocol", "Protocol"),
  method = ProtoField.string("hrpc.method", "Method"),
  status = ProtoField.string("hrpc.status", "Status"),
  exception = ProtoField.string("hrpc.exception", "Exception"),
  latency = ProtoField.double("hrpc.latency", "Latency in seconds"),
  request_in = ProtoField.framenum("hrpc.request_in", "Request in", base.NONE, frametype.REQUEST),
  response_in = ProtoField.framenum("hrpc.response_in", "Response in", base.NONE, frametype.RESPONSE),
  header = ProtoField.none("hrpc.header", "Header"),
  body = ProtoField.none("hrpc.body", "Body"),
}
for _, field in pairs(fields) do table.insert(protobuf.fields, field) end
hrpc.fields = protobuf.fields

local experts = {}
for name, row in pairs({
  failed = { "The call failed", expert.group.RESPONSE_CODE, expert.severity.WARN },
  malformed = { "Malformed message", expert.group.MALFORMED, expert.severity.ERROR },
  unsynchronized = { "Data without the start of its frame", expert.group.UNDECODED, expert.severity.NOTE },
  no_request = { "The request is not in the capture", expert.group.UNDECODED, expert.severity.NOTE },
  no_schema = { "The method has no protobuf schema", expert.group.UNDECODED, expert.severity.NOTE },
  encrypted = { "Encrypted message", expert.group.UNDECODED, expert.severity.NOTE },
}) do
  experts[name] = ProtoExpert.new("hrpc." .. name, row[1], row[2], row[3])
end
hrpc.experts = experts

-- Both tables are filled in the first pass. Later passes visit packets in any order, and use only the second.
local pending_calls = {} -- by connection and call id
local calls_by_message = {} -- by packet number and call id

function hrpc.init() pending_calls, calls_by_message = {}, {} end

local function get_connection_key(pinfo, from_client)
  local source, destination = tostring(pinfo.src) .. ":" .. pinfo.src_port, tostring(pinfo.dst) .. ":" .. pinfo.dst_port
  return from_client and source .. ">" .. destination or destination .. ">" .. source
end

local function get_pending_calls(pinfo, from_client)
  local key = get_connection_key(pinfo, from_client)
  pending_calls[key] = pending_calls[key] or {}
  return pending_calls[key]
end

local function record_request(pinfo, call_id, protocol, method)
  local key = pinfo.number .. ":" .. call_id
  if not pinfo.visited then
    local call = { protocol = protocol, method = method, request_in = pinfo.number, time = pinfo.rel_ts }
    get_pending_calls(pinfo, true)[call_id], calls_by_message[key] = call, call
  end
  return calls_by_message[key] or {}
end

-- Returns the call that a response completes. FATAL completes all pending calls, and returns the oldest.
local function match_response(pinfo, call_id, status)
  local key = pinfo.number .. ":" .. call_id
  if not pinfo.visited then
    local pending = get_pending_calls(pinfo, false)
    for id, call in pairs(status == "FATAL" and pending or { [call_id] = pending[call_id] }) do
      call.response_in, pending[id] = pinfo.number, nil
      local oldest = calls_by_message[key]
      if not oldest or call.request_in < oldest.request_in then calls_by_message[key] = call end
    end
  end
  return calls_by_message[key]
end

-- Returns the frame's size if a frame starts at `offset`, with whether it is from the client.
-- A request header starts with rpcKind, rpcOp 0 and the call id; a response header with the call id, the status
-- and version 9. As a call id, 9 would be -5, which Hadoop does not use.
local function match_frame_start(data, offset)
  local start = data:sub(offset + 1, offset + MAX_START_SIZE)
  local header = start:match("^....[\128-\255]*[\1-\127](\8.*)")
  if not header then return nil end
  local is_response = header:find("^\8[\128-\255]*[\0-\127]\16[\0-\2]\24\9")
    or header:find("^\8\223\255\255\255\15\16\0") -- a server's WRAP header has no version
  local size = 4 + Struct.unpack(">I4", start)
  if size > 4 and size <= MAX_FRAME_SIZE and (is_response or header:find("^\8[\0-\2]\16\0\24")) then
    return size, not is_response
  end
end

-- Returns `name` with only the characters of a Java class name, so that it is safe to print in a terminal.
local function sanitize_name(name) return (name:sub(1, 200):gsub("[^A-Za-z0-9_.$]", "?")) end

-- One frame that is being dissected. `offset` advances over its delimited messages.
local Frame = {}
Frame.__index = Frame

local function add_summary(pinfo, tree, message_type, details)
  local summary = message_type .. (details and " " .. details or "")
  tree:add(fields.type, message_type):set_generated()
  tree:append_text(", " .. summary)
  pinfo.cols.protocol = "HRPC"
  if pinfo.private.hrpc_has_summary then
    pinfo.cols.info:append(", " .. summary)
  else
    pinfo.cols.info:set(summary)
  end
  pinfo.cols.info:fence()
  pinfo.private.hrpc_has_summary = "true"
end

function Frame:add_generated(field, value)
  if value then self.tree:add(field, value):set_generated() end
end

-- Adds the next delimited message as a subtree. Returns its parsed fields, or an empty table if it is malformed.
function Frame:add_message(field, message_name)
  local start, stop = protobuf.read_delimited(self.data, self.offset, #self.data)
  if not start then
    self.tree:add_proto_expert_info(experts.malformed)
    return {}
  end
  local subtree = self.tree:add(field, self.tvb(self.offset, stop - self.offset)):append_text(": " .. message_name)
  if not protobuf.add_message(subtree, message_name, self.tvb, self.data, start, stop, 0) then
    subtree:add_proto_expert_info(experts.malformed)
  end
  self.offset = stop
  return protobuf.parse_message(self.data, start, stop) or {}
end

-- Returns the sanitized text of a value from parse_message, or nil if it is not length-delimited.
function Frame:get_name(span)
  return type(span) == "table" and sanitize_name(self.data:sub(span[1] + 1, span[2])) or nil
end

-- Returns the next string of a Writable invocation, which has a 16-bit length.
function Frame:read_writable_name()
  if self.offset + 2 > #self.data then return nil end
  local start = self.offset + 2
  self.offset = start + self.tvb(self.offset, 2):uint()
  return self:get_name({ start, self.offset })
end

-- Adds the names and the body of `call`. `body_index` is 1 for the request and 2 for the response.
function Frame:add_call(call, body_index)
  self:add_generated(fields.protocol, call.protocol)
  self:add_generated(fields.method, call.method)
  if not body_index then return end
  local body_types = METHODS[(call.protocol or "") .. "/" .. (call.method or "")]
  if body_types then
    self:add_message(fields.body, body_types[body_index])
  else
    self.tree:add_proto_expert_info(experts.no_schema)
  end
end

function Frame:dissect_request(call_id, header)
  local protocol, method
  if header[1] == WRITABLE_KIND then
    self.offset = self.offset + 8 -- the engine version
    protocol = self:read_writable_name()
    method = self:read_writable_name()
  else
    local names = self:add_message(fields.header, "hadoop.common.RequestHeaderProto")
    protocol, method = self:get_name(names[2]), self:get_name(names[1])
  end
  add_summary(self.pinfo, self.tree, "request", (method or "?") .. " #" .. call_id)
  self:add_generated(fields.response_in, record_request(self.pinfo, call_id, protocol, method).response_in)
  self:add_call({ protocol = protocol, method = method }, 1)
end

function Frame:dissect_response(call_id, header)
  local status, exception = STATUSES[header[2]] or "?", self:get_name(header[4])
  local call = match_response(self.pinfo, call_id, status)
  local details = (call and call.method or "?") .. " #" .. call_id .. " " .. status
  add_summary(self.pinfo, self.tree, "response", details .. (exception and " " .. exception:match("[^.]*$") or ""))
  self:add_generated(fields.status, status)
  self:add_generated(fields.exception, exception)
  if status ~= "SUCCESS" then self.tree:add_proto_expert_info(experts.failed) end
  if call then
    self:add_generated(fields.request_in, call.request_in)
    self:add_generated(fields.latency, tonumber(string.format("%.9f", self.pinfo.rel_ts - call.time)))
    self:add_call(call, status == "SUCCESS" and 2)
  elseif status ~= "FATAL" then
    self.tree:add_proto_expert_info(experts.no_request)
  end
end

local dissect_frame

-- Dissects the frames in a SASL token with integrity protection: RFC 4121's layout, or else DIGEST-MD5's.
function Frame:dissect_wrapped_frames(offset, limit)
  if limit - offset >= 16 and self.data:find("^\5\4.\255", offset + 1) then
    offset, limit = offset + 16, limit - self.tvb(offset + 4, 2):uint()
  else
    limit = limit - 16
  end
  repeat
    local size, from_client = match_frame_start(self.data, offset)
    if not size or offset + size > limit then return self.tree:add_proto_expert_info(experts.encrypted) end
    dissect_frame(self.tvb(offset, size):tvb(), self.pinfo, self.root, from_client, true)
    offset = offset + size
  until offset == limit
end

function Frame:dissect_control_frame(control, is_wrapped)
  add_summary(self.pinfo, self.tree, control.type)
  if not control.message_name then return end
  local message = self:add_message(fields.body, control.message_name)
  local token = message[3]
  if control.type == "sasl" and message[2] == SASL_WRAP_STATE and type(token) == "table" and not is_wrapped then
    self:dissect_wrapped_frames(token[1], token[2])
  end
end

function dissect_frame(tvb, pinfo, root, from_client, is_wrapped)
  local tree = root:add(hrpc, tvb())
  local frame = setmetatable({ tvb = tvb, data = tvb:raw(), offset = 4, pinfo = pinfo, root = root, tree = tree }, Frame)
  local header_name = from_client and "RpcRequestHeaderProto" or "RpcResponseHeaderProto"
  local header = frame:add_message(fields.header, "hadoop.common." .. header_name)
  local encoded_id = header[from_client and 3 or 1]
  if type(encoded_id) ~= "number" then return add_summary(pinfo, tree, "malformed") end
  local call_id = (from_client and protobuf.decode_zigzag or protobuf.to_int32)(encoded_id)
  frame:add_generated(fields.call_id, call_id)
  if CONTROL_FRAMES[call_id] and (from_client or header[2] == 0) then
    frame:dissect_control_frame(CONTROL_FRAMES[call_id], is_wrapped)
  elseif from_client then
    frame:dissect_request(call_id, header)
  else
    frame:dissect_response(call_id, header)
  end
end

local function has_preamble(data, offset) return data:sub(offset + 1, offset + #PREAMBLE) == PREAMBLE end

-- Returns the offset of the first frame after `offset`, or the end of `data`.
local function find_next_frame(data, offset)
  repeat offset = offset + 1 until offset >= #data or match_frame_start(data, offset)
  return offset
end

function hrpc.dissector(tvb, pinfo, root)
  local data, offset = tvb:raw(), 0
  while offset < #data do
    local available_size, is_preamble = #data - offset, has_preamble(data, offset)
    local size, from_client = match_frame_start(data, offset)
    size = is_preamble and PREAMBLE_SIZE or size
    if available_size < (size or MAX_START_SIZE) then
      pinfo.desegment_offset = offset
      pinfo.desegment_len = size and size - available_size or DESEGMENT_ONE_MORE_SEGMENT
      break
    elseif is_preamble then
      if not pinfo.visited then pending_calls[get_connection_key(pinfo, true)] = nil end
      add_summary(pinfo, root:add(hrpc, tvb(offset, size)), "preamble")
    elseif size then
      dissect_frame(tvb(offset, size):tvb(), pinfo, root, from_client, false)
    else
      size = find_next_frame(data, offset) - offset
      local tree = root:add(hrpc, tvb(offset, size))
      tree:add_proto_expert_info(experts.unsynchronized)
      add_summary(pinfo, tree, "continuation")
    end
    offset = offset + size
  end
  return #data
end

hrpc:register_heuristic("tcp", function(tvb, pinfo, root)
  local start = tvb:raw(0, math.min(tvb:len(), MAX_START_SIZE))
  if not (has_preamble(start, 0) or match_frame_start(start, 0)) then return false end
  pinfo.conversation = hrpc
  hrpc.dissector(tvb, pinfo, root)
  return true
end)
DissectorTable.get("tcp.port"):add_for_decode_as(hrpc)

-- Without the first, another protocol that is registered for either port receives the connection. Without the
-- second, a frame is lost if one of its segments is retransmitted. Wireshark applies the user's settings later.
set_preference("tcp.try_heuristic_first", true)
set_preference("tcp.reassemble_out_of_order", true)
