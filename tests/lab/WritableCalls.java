import java.io.IOException;
import java.net.InetSocketAddress;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.ipc.ProtocolSignature;
import org.apache.hadoop.ipc.RPC;
import org.apache.hadoop.ipc.Server;
import org.apache.hadoop.ipc.VersionedProtocol;

/** Starts a Writable RPC server on the address in the first argument, and calls one method per result type. */
public class WritableCalls {
  public interface Sample extends VersionedProtocol {
    long versionID = 1;

    void nothing() throws IOException;
    boolean primitive(int number) throws IOException;
    String string(String text) throws IOException;
    Text writable(int size) throws IOException;
    Text absent() throws IOException;
    String[] array() throws IOException;
    Text failure() throws IOException;
  }

  public static class SampleServer implements Sample {
    public void nothing() {}
    public boolean primitive(int number) { return true; }
    public String string(String text) { return text; }
    public Text writable(int size) { return new Text(new byte[size]); }
    public Text absent() { return null; }
    public String[] array() { return new String[] {"", "", "last"}; }
    public Text failure() throws IOException { throw new IOException("as asked"); }
    public long getProtocolVersion(String protocol, long version) { return versionID; }
    public ProtocolSignature getProtocolSignature(String protocol, long version, int hash) {
      return new ProtocolSignature(versionID, null);
    }
  }

  public static void main(String[] arguments) throws Exception {
    Configuration conf = new Configuration();
    Server server = RPC.getServer(Sample.class, new SampleServer(), arguments[0], 9000, conf);
    server.start();
    Sample proxy = RPC.getProxy(Sample.class, 1, new InetSocketAddress(arguments[0], 9000), conf);
    proxy.nothing();
    proxy.primitive(7);
    proxy.writable(3000);
    proxy.string("text");
    proxy.absent();
    proxy.array();
    try {
      proxy.failure();
    } catch (IOException expected) {
      proxy.writable(5);
    }
    RPC.stopProxy(proxy);
    System.exit(0);
  }
}
