import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Base64;
import java.util.Map;
import javax.security.auth.callback.*;
import javax.security.sasl.*;

/** The JDK's DIGEST-MD5 on lines of base64. After "ROLE QOP CIPHER" it logs in, then echoes tokens until an empty line. */
public class DigestPeer {
  static final BufferedReader in = new BufferedReader(new InputStreamReader(System.in));

  public static void main(String[] args) throws Exception {
    CallbackHandler login = callbacks -> {
      for (Callback callback : callbacks) {
        if (callback instanceof NameCallback name) name.setName(args[0]);
        if (callback instanceof PasswordCallback password) password.setPassword(args[1].toCharArray());
        if (callback instanceof RealmCallback realm) realm.setText(realm.getDefaultText());
        if (callback instanceof AuthorizeCallback authorize) authorize.setAuthorized(true);
      }
    };
    for (String line; (line = in.readLine()) != null; ) {
      String[] words = line.split(" ");
      Map<String, String> properties = Map.of(Sasl.QOP, words[1], "com.sun.security.sasl.digest.cipher", words[2]);
      if (words[0].equals("client")) {
        SaslClient client = Sasl.createSaslClient(new String[] {"DIGEST-MD5"}, null, "", "default", properties, login);
        write(client.evaluateChallenge(read()));
        client.evaluateChallenge(read());
        for (byte[] token; (token = read()).length > 0; ) {
          byte[] data = client.unwrap(token, 0, token.length);
          write(client.wrap(data, 0, data.length));
        }
      } else {
        SaslServer server = Sasl.createSaslServer("DIGEST-MD5", "", "default", properties, login);
        write(server.evaluateResponse(new byte[0]));
        write(server.evaluateResponse(read()));
        for (byte[] token; (token = read()).length > 0; ) {
          byte[] data = server.unwrap(token, 0, token.length);
          write(server.wrap(data, 0, data.length));
        }
      }
    }
  }

  static byte[] read() throws Exception {
    return Base64.getDecoder().decode(in.readLine());
  }

  static void write(byte[] data) {
    System.out.println(Base64.getEncoder().encodeToString(data));
  }
}
