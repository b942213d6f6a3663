// Preloading this keeps Node.js from reaching anything but loopback.
const { Socket } = require("node:net");

const connect = Socket.prototype.connect;
Socket.prototype.connect = function (...given) {
  const { host } = given.flat()[0];
  if (host !== "127.0.0.1") throw new Error(`a client tried to reach ${host}`);
  return connect.apply(this, given);
};
